"""Runs as one study: an entry for each method at each setting, with the runs of its seeds taken together."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.evaluation.estimates import Estimate, geometric_mean
from jspec.evaluation.metrics import Figures, heading
from jspec.evaluation.results import Results
from jspec.report.factors import CONDITIONS, DEFAULT, SEEDS, Factors, factors_of, is_number, words
from jspec.storage.identity import digest

Runs = Mapping[str, Results]
MEASURE_KEYS = {  # What each measure is called in summary.json.
    "acceptance": "acceptance_length",
    "per_sample": "acceptance_per_sample",
    "speed_bench": "speed_bench_length",
    "speedup": "speedup",
    "likelihood": "log_likelihood",
    "score": "score",
}
MEASURES = {measure: heading(key) for measure, key in MEASURE_KEYS.items()}
LOSS_MARKS = {True: "", False: " (lossy)", None: " (not declared lossless)"}
NEEDS = {"speedup": "a live run with a baseline", "likelihood": "--likelihood", "score": "--scorer"}  # For messages.
NEEDS["speed_bench"] = "--prompts speed-bench:DIR"
_LABELS = ("name", "run")  # Factors that only name a run.


@dataclass(frozen=True, eq=False)
class Entry:
    """One method at one setting."""

    factors: Factors
    runs: Sequence[Results]  # One for each seed.

    @property
    def lossless(self) -> bool | None:
        return self.runs[0].lossless

    @property
    def is_served(self) -> bool:
        return bool(self.runs[0].server)

    @property
    def prompts(self) -> str:
        """Their hash."""
        return self.runs[0].manifest["prompts"]["digest"]

    @property
    def conditions(self) -> Factors:
        return {key: value for key, value in self.factors.items() if key in CONDITIONS}

    @functools.cached_property
    def figures(self) -> Figures:
        heads = [str(run.manifest["drafter"].get("weights")) for run in self.runs]
        samples = (run.samples for run in self.runs)
        return Figures.of(*samples, heads=heads, prompts=self.prompts, benchmark=self.runs[0].benchmark)

    def parts(self, by: str) -> dict[str, Figures]:
        """The figures of each "category" or "group". Prompts with no groups are split by category."""
        groups = self.figures.groups() if by == "group" else {}
        return groups or self.figures.split(lambda sample: sample.category or "no category")

    def measure(self, name: str, part: Figures | None = None) -> Estimate | None:
        """One of `MEASURES`, on all prompts or on one of `parts`. None if the runs lack it."""
        return self._speedup() if name == "speedup" else getattr(part or self.figures, MEASURE_KEYS[name])()

    def _speedup(self) -> Estimate | None:
        timed = [run.speed.get("timings") or [run.speed] for run in self.runs]
        by_run = [[one["speedup"] for one in own] for own in timed if all(one.get("speedup") for one in own)]
        if not by_run:
            return None
        # With several seeds, each is one timing: its repeats share its text, and so are not independent.
        return geometric_mean(by_run[0] if len(by_run) == 1 else [geometric_mean(own).value for own in by_run])


class Study:
    """`named` says that the keys of `runs` are names that the user chose, and not those of folders."""

    def __init__(self, runs: Runs, named: bool = True):
        require(runs, "There are no results to report.")
        self.runs, self.factors = runs, factors_of(runs)
        if named:
            self._take_names()
        alike = defaultdict(list)
        for name, factors in self.factors.items():
            alike[frozenset(factors.items())].append(name)
        self.entries = []
        for names in alike.values():
            if _differ_only_in_seeds([runs[name] for name in names]):
                self.entries.append(Entry(self.factors[names[0]], [runs[name] for name in names]))
            else:  # Something that no factor shows sets them apart.
                for name in names:
                    self.factors[name] = self.factors[name] | {"run": str(name)}
                    self.entries.append(Entry(self.factors[name], [runs[name]]))
        self.keys = list(dict.fromkeys(key for entry in self.entries for key in entry.factors))

    def _take_names(self) -> None:
        """Label a method by the name of its run, if it has only one run."""

        def method(factors: Factors) -> frozenset[Any]:
            return frozenset(item for item in factors.items() if item[0] not in CONDITIONS and not is_number(item[1]))

        counts = Counter(map(method, self.factors.values()))
        for name, factors in self.factors.items():
            if name and not self.runs[name].cell and counts[method(factors)] == 1:
                self.factors[name] = {"name": str(name)} | factors

    def names(self) -> dict[str, Results]:
        """Each run under the label that every table gives its entry, and with its seeds if the entry has several."""
        labels = {}
        for entry in self.entries:
            seeds, label = [_seeds(run) for run in entry.runs], self.label(entry)
            for run, own in zip(entry.runs, seeds, strict=True):
                varied = {key: seed for key, seed in own.items() if any(one.get(key) != seed for one in seeds)}
                labels[id(run), frozenset(entry.factors.items())] = ", ".join(filter(None, [label, words(varied)]))
        found = {name: labels[id(run), frozenset(self.factors[name].items())] for name, run in self.runs.items()}
        counts = Counter(found.values())
        return {one if counts[one] == 1 else f"{one}, run {name}": self.runs[name] for name, one in found.items()}

    def check_factors(self, names: Iterable[str], also: Sequence[str] = ()) -> None:
        for name in names:
            require(name not in SEEDS, f"{name} is not a factor: the runs of several seeds are taken together.")
            if name not in (*self.keys, *also):
                raise unknown("factor", name, [*self.keys, *also])

    def label(self, entry: Entry, keys: Iterable[str] | None = None) -> str:
        """Its factors among `keys`. A name stands for all that the entries of that name share."""
        own = {key: entry.factors[key] for key in (self.keys if keys is None else keys) if key in entry.factors}
        if "name" in own:
            twins = [other.factors for other in self.entries if other.factors.get("name") == own["name"]]
            own = {"name": own["name"]} | {k: v for k, v in own.items() if any(twin.get(k) != v for twin in twins)}
        if own.keys() & {"name", "drafter"}:  # Leave out unset options, and an architecture that the drafter implies.
            kin = [other.factors for other in self.entries if other.factors["drafter"] == entry.factors["drafter"]]
            implied = {"arch"} if "drafter" in own and len({one.get("arch") for one in kin}) == 1 else set()
            own = {
                key: value for key, value in own.items() if key not in implied and (value != DEFAULT or key == "name")
            }
        return words(own) + ("" if entry.is_served else LOSS_MARKS[entry.lossless])

    def matching(self, wanted: Mapping[str, Any]) -> list[Entry]:
        """The entries with these values, which may be given as text."""
        self.check_factors(wanted)
        found = [one for one in self.entries if all(_matches(one.factors.get(k), value) for k, value in wanted.items())]
        had = {
            key: dict.fromkeys(str(one.factors[key]) for one in self.entries if key in one.factors) for key in wanted
        }
        choices = "; ".join(f"{key} is {' or '.join(values)}" for key, values in had.items())
        require(found, f"No cell has {', '.join(f'{key}={value}' for key, value in wanted.items())}. Here {choices}.")
        return found

    def pairs(self, baseline: Mapping[str, Any] | None = None) -> list[tuple[Entry, Entry]]:
        """Each entry with the `baseline` entry at its own settings. With none, all that differ in one way only."""
        if not baseline:
            drafting = [entry for entry in self.entries if entry.factors["drafter"] != "none"]
            drafting = drafting if len(drafting) > 1 else self.entries
            return [pair[::-1] for pair in itertools.combinations(drafting, 2) if _differ_in_one_way(*pair)]
        bases = self.matching(baseline)
        settings = [
            key
            for key in self.keys
            if key not in (*baseline, *_LABELS) and len({one.factors.get(key) for one in bases}) > 1
        ]
        found = []
        for entry in (entry for entry in self.entries if entry not in bases):
            on_its_prompts = [base for base in bases if base.prompts == entry.prompts]
            require(
                on_its_prompts,
                f"'{self.label(entry)}' and the baseline ran on different prompts, so they cannot be paired. "
                "Run the baseline on those prompts too, or report the runs apart.",
            )
            shared = [key for key in (*settings, *CONDITIONS) if key in entry.factors and key not in baseline]
            own = [(entry, base) for base in on_its_prompts if _agree(entry, base, shared)]
            if not own:
                warn(f"'{self.label(entry)}' has no baseline at its own settings, and is left out of the differences.")
            found += own
        require(found or len(bases) == len(self.entries), "No cell has a baseline at its own settings.")
        return found

    def local_twins(self, served: Entry) -> list[Entry]:
        """The local entries under a server's conditions. Those with its tree are preferred, then those that draft."""
        local = [one for one in self.entries if not one.is_served and _agree(served, one, CONDITIONS)]
        drafting = [one for one in local if one.factors["drafter"] != "none"]
        tree = served.runs[0].manifest["tree"]
        return [one for one in drafting if tree.items() <= one.runs[0].manifest["tree"].items()] or drafting or local


def _seeds(run: Results) -> dict[str, Any]:
    return {"seed": run.manifest["settings"]["seed"]} | {key: run.cell[key] for key in SEEDS if key in run.cell}


def _differ_only_in_seeds(runs: Sequence[Results]) -> bool:
    sampling = [run.manifest["settings"]["seed"] for run in runs]
    # A cell's `seed` is that of training if the sampling has only one.
    training = [run.cell.get("head_seed", run.cell.get("seed") if len(set(sampling)) == 1 else None) for run in runs]
    drafters = {(seed, digest(run.manifest["drafter"])) for seed, run in zip(training, runs, strict=True)}
    is_one_method = len({digest([run.manifest[key] for key in ("tree", "verifier")]) for run in runs}) == 1
    return (
        is_one_method
        and len(drafters) == len(set(training))
        and len({*zip(sampling, training, strict=True)}) == len(runs)
    )


def _matches(value: Any, wanted: Any) -> bool:
    try:
        return value is not None and (str(value).casefold() == str(wanted).casefold() or float(value) == float(wanted))
    except (ValueError, TypeError):
        return False


def _agree(first: Entry, second: Entry, keys: Iterable[str]) -> bool:
    return all(first.factors[k] == second.factors[k] for k in keys if k in first.factors and k in second.factors)


def _differ_in_one_way(first: Entry, second: Entry) -> bool:
    """All the bounds of the tree count as one way. So does the drafter, with its options."""
    weights = {entry.runs[0].manifest["target"].get("weights") for entry in (first, second)} - {None}
    if first.prompts != second.prompts or len(weights) > 1:  # A user's factor may stand in for these conditions.
        return False
    ways = dict.fromkeys(("depth", "width", "growth"), "nodes") | dict.fromkeys(("arch", "draft"), "drafter")
    differing = {ways.get(key, key) for key in first.factors if key not in _LABELS and not _agree(first, second, [key])}
    if "drafter" in differing:
        differing = {key for key in differing if key in ("drafter", "nodes", "verifier", "coupled", *CONDITIONS)}
    return len(differing) <= 1 and not differing & {*CONDITIONS}
