"""The results of an evaluation, in memory and on disk."""

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.engine.requests import Sample
from jspec.evaluation import metrics
from jspec.storage.files import PathLike, read_json, read_lines, write_json, write_lines
from jspec.storage.migrations.results import FORMAT

SAMPLES_FILE, SUMMARY_FILE, TRACES_FILE, CHOICES_FILE = "samples.jsonl", "summary.json", "traces.jsonl", "choices.jsonl"
INDEX_FILE, DETAILS_FILE, FINDINGS_FILE = "experiment.json", "rounds.jsonl", "diagnosis.json"
SPEED_KEYS = (
    "tokens_per_second", "decode_tokens_per_second", "compile_seconds", "timed_samples", "speedup", "decode_speedup",
    "round_seconds", "stage_seconds", "seconds_per_round", "plain_steps_per_round", "latency",
    "timings", "speed_intervals", "noisy",
)  # fmt: skip


@dataclass(frozen=True)
class Results:
    """What `evaluate` measured."""

    samples: list[Sample]
    """One for each turn, in the prompts' order."""
    manifest: dict[str, Any]
    """What is needed to repeat the run."""
    speed: dict[str, Any] = field(default_factory=dict)
    """Rates and times. A replay has none."""
    traces: list[dict[str, Any]] = field(default_factory=list)
    """The trees of the traced samples."""
    choices: list[dict[str, Any]] = field(default_factory=list)
    """The trees that a policy chose, call by call."""
    cell: dict[str, Any] = field(default_factory=dict)
    """The settings that set it apart within an experiment."""
    details: list[dict[str, Any]] = field(default_factory=list)
    """For each replayed or traced sample, why its rounds ended and how its tokens were ranked. Read by `Diagnosis`."""
    findings: dict[str, Any] = field(default_factory=dict)
    """The totals that `Diagnosis` reads."""

    def __repr__(self) -> str:
        acceptance = (
            "no rounds" if self.acceptance_length is None else f"acceptance length {self.acceptance_length:.3f}"
        )
        return f"Results({self.manifest.get('drafter', {}).get('name')}, {len(self.samples)} samples, {acceptance})"

    def rows(self) -> list[dict[str, Any]]:
        """A flat row for each sample, with the run's `cell`, for `pandas.DataFrame(results.rows())`."""
        return [
            self.cell
            | {key: getattr(sample, key) for key in ("id", "turn", "category", "finish_reason", "text")}
            | {
                "prompt_tokens": len(sample.prompt_ids),
                "new_tokens": len(sample.token_ids),
                "rounds": len(sample.rounds),
            }
            | {"acceptance_length": metrics.acceptance_length([sample])}
            | {"log_likelihood": metrics.log_likelihood(sample), "score": sample.score}
            for sample in self.samples
        ]

    def summary_row(self) -> dict[str, Any]:
        """One flat row for the whole run: its `cell`, every single number of `summary`, and the interval's ends."""
        low, high = self.summary["acceptance_interval"] or (None, None)
        numbers = {key: value for key, value in self.summary.items() if isinstance(value, int | float)}
        return self.cell | numbers | {"acceptance_low": low, "acceptance_high": high}

    @property
    def acceptance_length(self) -> float | None:
        """Tokens emitted by rounds, divided by rounds. None if there were no rounds."""
        return metrics.acceptance_length(self.samples)

    @property
    def lossless(self) -> bool | None:
        """Whether the verifier keeps the target's distribution. None if it does not say."""
        return self.manifest["verifier"]["lossless"]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        speed = {key: self.speed.get(key) for key in SPEED_KEYS}
        head = {"format_version": FORMAT.version, "lossless": self.lossless}
        return head | metrics.summarise(self.samples) | speed | {"manifest": self.manifest}

    def manifest_text(self) -> str:
        """The manifest as JSON."""
        return json.dumps(self.manifest, indent=2, ensure_ascii=False, default=str)

    def minus(self, other: "Results") -> metrics.Difference:
        """This acceptance length less that of `other` on the same prompts: a `value`, and a paired 95% `interval`."""
        return metrics.paired_difference(self.samples, other.samples)

    def save(self, folder: PathLike) -> None:
        """Write the results into `folder`."""
        folder = Path(folder)
        write_lines(folder / SAMPLES_FILE, (sample.to_json() for sample in self.samples))
        for name, rows in ((TRACES_FILE, self.traces), (CHOICES_FILE, self.choices), (DETAILS_FILE, self.details)):
            if rows:
                write_lines(folder / name, rows)
        if self.findings:
            write_json(folder / FINDINGS_FILE, {"format_version": FORMAT.version, "findings": self.findings})
        write_json(folder / SUMMARY_FILE, self.summary)  # Last, since it marks the run as finished.

    @classmethod
    def load(cls, folder: PathLike, details: bool = True) -> "Results":
        """The results in `folder`. Leaving out their `details` saves memory."""
        folder = Path(folder)
        summary = read_json(folder / SUMMARY_FILE, FORMAT)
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
        rows = list(read_lines(folder / DETAILS_FILE)) if details else []
        diagnosis = read_json(folder / FINDINGS_FILE, FORMAT) if (folder / FINDINGS_FILE).exists() else {}
        return cls(samples, summary["manifest"], speed, traces, choices, {}, rows, diagnosis.get("findings", {}))


def load_all(folder: Path, details: bool = True) -> dict[str, Results]:
    """The results by name in an experiment's folder, a run's folder, or a folder of runs."""
    require(folder.is_dir(), f"There is no folder {folder}.")
    if (folder / INDEX_FILE).exists():
        cells = read_json(folder / INDEX_FILE, FORMAT).get("cells", [])
        listed = [(cell["name"], folder / cell["folder"], cell["settings"]) for cell in cells]
    else:
        summaries = [*folder.glob(SUMMARY_FILE), *sorted(folder.glob(f"*/{SUMMARY_FILE}"))]
        listed = [(path.resolve().parent.name, path.parent, {}) for path in summaries]
    require(listed, f"{folder} holds no finished results. Give the --out folder of `jspec bench` or `jspec run`.")
    found, numbers = {}, dict[int, int]()
    for name, path, cell in listed:
        found[name] = replace(Results.load(path, details), cell=cell)
        for sample in found[name].samples:  # Equal numbers share one object, which saves most of a large grid's memory.
            for own in (sample.prompt_ids, sample.token_ids, sample.text_ends or []):
                own[:] = map(numbers.setdefault, own, own)
    return found
