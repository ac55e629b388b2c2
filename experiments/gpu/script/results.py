"""The rows that have been measured on one kind of card."""

import re
import statistics
from collections import defaultdict

from jspec.storage.files import Format, read_json, write_json

FORMAT = Format(1)
KERNELS, PEERS = ("mosaic", "pallas"), ("xla", "cudnn", "cudnn folded", "flex")


class ResultsFile:
    """Another card or another JAX has another file, so their times never meet in a ratio."""

    def __init__(self, folder, machine, planned):
        name = f"{machine['device']} jax {machine['jax']}{' rehearsal' * machine['rehearsal']}"
        self.path = folder / (re.sub(r"[^\w.]+", "-", name) + ".json")
        self._machine, self._planned = machine, planned
        stored = read_json(self.path, FORMAT)["rows"] if self.path.exists() else []
        self._rows = {tuple(row["names"]): row for row in stored}

    def has(self, names, only_if_measured=False):
        return names in self._rows and not (only_if_measured and self._rows[names].keys() & {"failed", "skipped"})

    def add(self, names, figures):
        self._rows[names] = {"names": names, **figures}
        left = sum(one not in self._rows for one in self._planned)
        contents = {"rows left": left, "ratios": self.ratios(), "rows": list(self._rows.values())}
        write_json(self.path, FORMAT.header(**self._machine, **contents))

    def own_failures(self, chosen):
        """A peer that refuses a shape is no fault of jspec's."""
        failed = [names for names in chosen if "failed" in self._rows.get(names, ())]
        return [names for names in failed if not (names[0] == "attention" and names[2] in PEERS[1:])]

    def ratios(self):
        """A round against a plain step with the same kernel, and attention against its fastest peer at each shape."""
        seconds = {
            (what, shape, row.get("kernel", name)): row["seconds"]
            for (what, shape, name), row in self._rows.items()
            if "seconds" in row
        }
        found, leads = {}, defaultdict(list)
        for (what, shape, kernel), own in seconds.items():
            if what.startswith("round") and (plain := seconds.get(("plain step", shape, kernel))):
                found[f"{kernel}: plain steps per {what}, {shape}"] = own / plain
            peers = [seconds[what, shape, peer] for peer in PEERS if (what, shape, peer) in seconds]
            if what == "attention" and kernel in KERNELS and peers:
                leads[kernel].append(min(peers) / own)
        for kernel, at_each_shape in leads.items():
            found[f"{kernel}: attention's speed over the best peer's"] = statistics.geometric_mean(at_each_shape)
        return found
