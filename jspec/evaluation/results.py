"""The results of an evaluation, in memory and on disk."""

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.engine.requests import Sample
from jspec.errors import JspecError, require
from jspec.evaluation import metrics
from jspec.files import PathLike, read_json, read_lines, write_json, write_lines

FORMAT_VERSION = 1
SAMPLES_FILE, SUMMARY_FILE, TRACES_FILE, CHOICES_FILE = "samples.jsonl", "summary.json", "traces.jsonl", "choices.jsonl"
INDEX_FILE = "experiment.json"
SPEED_KEYS = (
    "tokens_per_second", "decode_tokens_per_second", "compile_seconds", "timed_samples", "speedup", "decode_speedup",
    "round_seconds", "stage_seconds", "seconds_per_round", "plain_steps_per_round", "latency",
)  # fmt: skip


@dataclass(frozen=True)
class Results:
    samples: list[Sample]
    manifest: dict[str, Any]
    speed: dict[str, Any] = field(default_factory=dict)  # Empty for a replay.
    traces: list[dict[str, Any]] = field(default_factory=list)
    choices: list[dict[str, Any]] = field(default_factory=list)  # The trees that a policy chose, call by call.
    cell: dict[str, Any] = field(default_factory=dict)  # What sets it apart within an experiment.

    @property
    def acceptance_length(self) -> float | None:
        return metrics.acceptance_length(self.samples)

    @property
    def lossless(self) -> bool:
        return self.manifest["verifier"]["lossless"]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        speed = {key: self.speed.get(key) for key in SPEED_KEYS}
        head = {"format_version": FORMAT_VERSION, "lossless": self.lossless}
        return head | metrics.summarise(self.samples) | speed | {"manifest": self.manifest}

    def manifest_text(self) -> str:
        return json.dumps(self.manifest, indent=2, ensure_ascii=False, default=str)

    def minus(self, other: "Results") -> metrics.Difference:
        """This acceptance length less another's on the same prompts, with a paired interval."""
        return metrics.paired_difference(self.samples, other.samples)

    def save(self, folder: PathLike) -> None:
        folder = Path(folder)
        write_lines(folder / SAMPLES_FILE, (sample.to_json() for sample in self.samples))
        for name, rows in ((TRACES_FILE, self.traces), (CHOICES_FILE, self.choices)):
            if rows:
                write_lines(folder / name, rows)
        write_json(folder / SUMMARY_FILE, self.summary)  # Last, since it marks the run as finished.

    @classmethod
    def load(cls, folder: PathLike) -> "Results":
        folder = Path(folder)
        summary = read_json(folder / SUMMARY_FILE, FORMAT_VERSION)
        try:
            samples = [Sample.from_json(row) for row in read_lines(folder / SAMPLES_FILE)]
            expected = summary["samples"] + summary["errors"] + summary["cancelled"]
        except (TypeError, KeyError) as error:
            raise JspecError(f"The results in {folder} are damaged: {error}.") from None
        require(
            len(samples) == expected, f"{folder / SAMPLES_FILE} has {len(samples)} rows, but should have {expected}."
        )
        speed = {key: summary[key] for key in SPEED_KEYS if summary.get(key) is not None}
        traces, choices = (list(read_lines(folder / name)) for name in (TRACES_FILE, CHOICES_FILE))
        return cls(samples, summary["manifest"], speed, traces, choices)


def load_all(folder: Path) -> dict[str, Results]:
    """The results by name in an experiment's folder, a run's folder, or a folder of runs."""
    require(folder.is_dir(), f"There is no folder {folder}.")
    if (folder / INDEX_FILE).exists():
        cells = read_json(folder / INDEX_FILE, FORMAT_VERSION).get("cells", [])
        found = {cell["name"]: replace(Results.load(folder / cell["folder"]), cell=cell["settings"]) for cell in cells}
    else:
        summaries = [*folder.glob(SUMMARY_FILE), *sorted(folder.glob(f"*/{SUMMARY_FILE}"))]
        found = {path.resolve().parent.name: Results.load(path.parent) for path in summaries}
    require(found, f"{folder} holds no finished results. Give the --out folder of `jspec bench` or `jspec run`.")
    return found
