"""The results of an evaluation, in memory and on disk."""

import contextlib
import functools
import json
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.engine.requests import Sample
from jspec.evaluation import metrics
from jspec.evaluation.conversations import key_of
from jspec.evaluation.estimates import Estimate
from jspec.evaluation.partings import partings
from jspec.storage.files import PathLike, atomic, read_json, read_lines, write_json, write_lines
from jspec.storage.identity import differences, without
from jspec.storage.migrations.results import FORMAT

SAMPLES_FILE, SUMMARY_FILE, TRACES_FILE, CHOICES_FILE = "samples.jsonl", "summary.json", "traces.jsonl", "choices.jsonl"
RUN_FILE, INDEX_FILE, DETAILS_FILE, FINDINGS_FILE = "run.json", "experiment.json", "rounds.jsonl", "diagnosis.json"
SPEED_KEYS = (
    "tokens_per_second", "decode_tokens_per_second", "compile_seconds", "timed_samples", "speedup", "decode_speedup",
    "stage_seconds", "seconds_per_round", "plain_steps_per_round", "latency",
    "timings", "speed_intervals", "noisy",
)  # fmt: skip


@dataclass(frozen=True)
class Results:
    """What `evaluate` measured."""

    samples: list[Sample]
    """One for each turn, in the prompts' order, and then by `sample_index`."""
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
        length = self.acceptance_length
        acceptance = "no rounds" if length is None else f"acceptance length {length:.3f}"
        return f"Results({self.manifest.get('drafter', {}).get('name')}, {len(self.samples)} samples, {acceptance})"

    def rows(self) -> list[dict[str, Any]]:
        """A flat row for each sample, with the run's `cell` and `factors`, for `pandas.DataFrame(results.rows())`."""
        rows = [
            self.cell
            | {key: getattr(sample, key) for key in ("id", "turn", "sample_index", "category", "finish_reason", "text")}
            | {
                "prompt_tokens": len(sample.prompt_ids),
                "new_tokens": len(sample.token_ids),
                "rounds": metrics.count_rounds(sample),
            }
            | {"acceptance_length": metrics.acceptance_length([sample])}
            | {"log_likelihood": metrics.log_likelihood(sample), "score": sample.score}
            for sample in self.samples
        ]
        return [self.factors_beside(row) | row for row in rows]

    def summary_row(self) -> dict[str, Any]:
        """One flat row for the whole run: its `cell` and `factors`, each number of `summary`, and the interval."""
        low, high = self.summary["acceptance_interval"] or (None, None)
        numbers = {key: value for key, value in self.summary.items() if isinstance(value, int | float)}
        row = self.cell | numbers | {"acceptance_low": low, "acceptance_high": high}
        return self.factors_beside(row) | row

    def with_factors(self, **factors: Any) -> "Results":
        """A copy with more `factors` of your own, such as `step=100`. They are saved with it, and reports treat them as
        they treat options. Each is a number, a string or a bool, and None removes one.
        """
        own = {name: value for name, value in (self.factors | checked_factors(factors)).items() if value is not None}
        return replace(self, manifest=self.manifest | {"factors": own})

    @property
    def factors(self) -> dict[str, Any]:
        """Those that `with_factors` gave it."""
        return self.manifest.get("factors", {})

    def factors_beside(self, taken: Container[str]) -> dict[str, Any]:
        """`factors`, with the prefix own_ on each whose name is among the `taken` ones of jspec's."""
        return {f"own_{name}" if name in taken else name: value for name, value in self.factors.items()}

    @property
    def benchmark(self) -> str | None:
        """That of its prompts."""
        return self.manifest.get("prompts", {}).get("benchmark")

    @property
    def acceptance_length(self) -> float | None:
        """Tokens emitted by rounds, divided by rounds. None if there were no rounds."""
        return metrics.acceptance_length(self.samples)

    @property
    def lossless(self) -> bool | None:
        """Whether the verifier keeps the target's distribution. None if it does not say."""
        return self.manifest["verifier"]["lossless"]

    @property
    def server(self) -> dict[str, Any] | None:
        """The `kind` and `model` of the server that was measured. None if jspec decoded."""
        return self.manifest.get("server")

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        speed = {key: self.speed.get(key) for key in SPEED_KEYS}
        head = FORMAT.header(lossless=self.lossless)
        return head | metrics.summarise(self.samples, self.benchmark) | speed | {"manifest": self.manifest}

    def manifest_text(self) -> str:
        """The manifest as JSON."""
        return json.dumps(self.manifest, indent=2, ensure_ascii=False, default=str)

    def minus(self, other: "Results") -> Estimate:
        """This acceptance length less that of `other` on the same prompts: a `value`, and a paired 95% `interval`.
        Only the samples that both finished count.
        """
        metrics.require_same_prompts(self.samples, other.samples)
        failed = {key_of(sample) for sample in (*self.samples, *other.samples) if not sample.ok}
        shared = ([sample for sample in run.samples if key_of(sample) not in failed] for run in (self, other))
        ours, theirs = (metrics.Figures.of(samples).acceptance_length() for samples in shared)
        if ours is None or theirs is None:
            raise JspecError("A run with no rounds has no acceptance length to compare.")
        return ours - theirs

    def partings(self, other: "Results") -> list[dict[str, Any]]:
        """A row for each sample whose tokens or rounds are not those in `other`, a run on the same prompts. It has the
        `position` of the first token that differs, the text `before` it, and each side's token, text and rounds.
        """
        metrics.require_same_prompts(self.samples, other.samples)
        return partings(self.samples, other.samples)

    def save(self, folder: PathLike) -> None:
        """Write the results into `folder`. They may replace results that were saved there before, but never another
        run that was made there, or any other file.
        """
        folder = Path(folder)
        earlier = Results.load(folder) if _holds_results(folder) else None
        is_same_run = earlier is not None and _are_one_run(earlier, self)
        require(
            is_same_run or not (folder / RUN_FILE).exists(),
            f"{folder} is the folder of another run, which these results would pass for. Use another folder.",
        )
        present = [name for name in _files_of(self) if (folder / name).exists()]
        own = {name for name, contents in _files_of(earlier).items() if contents} if earlier else set()
        others = [name for name in present if name not in own]
        require(not others, f"{folder} has a {', '.join(others)} that is not from saved results. Use another folder.")
        left_over = [] if is_same_run else [name for name in present if not _files_of(self)[name]]
        write_results(self, folder)
        for name in left_over:  # Files of the earlier results would be read as part of these.
            (folder / name).unlink()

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


def checked_factors(factors: Mapping[str, Any]) -> dict[str, Any]:
    """With Python's own number for one of NumPy or JAX."""
    found = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in factors.items()}
    for name, value in found.items():
        require(name.isidentifier(), f"A factor's name has only letters, digits and underscores, unlike {name!r:.40}.")
        require(
            isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)),
            f"The factor {name} must be a finite number, a string or a bool, not {value!r:.40}.",
        )
    return found


def write_results(results: Results, folder: Path) -> None:
    """No file is replaced until all are written, and the summary, which marks the run as finished, is last."""
    with contextlib.ExitStack() as stack:
        for name, contents in _files_of(results).items():
            if contents or name == SAMPLES_FILE:
                write = write_lines if name.endswith(".jsonl") else write_json
                write(stack.enter_context(atomic(folder / name)), contents)


def _files_of(results: Results) -> dict[str, Any]:
    return {
        SUMMARY_FILE: results.summary,
        SAMPLES_FILE: (sample.to_json() for sample in results.samples),
        TRACES_FILE: results.traces,
        CHOICES_FILE: results.choices,
        DETAILS_FILE: results.details,
        FINDINGS_FILE: results.findings and FORMAT.header(findings=results.findings),
    }


def _holds_results(folder: Path) -> bool:
    try:
        return "manifest" in read_json(folder / SUMMARY_FILE, FORMAT)
    except JspecError:
        return False


def _are_one_run(first: Results, second: Results) -> bool:
    """What was measured afterwards, such as scores or a speed-up, and the user's factors may differ."""
    ours, theirs = ([(key_of(one), one.token_ids, one.rounds) for one in run.samples] for run in (first, second))
    manifests = (without(json.loads(run.manifest_text()), "factors") for run in (first, second))
    return ours == theirs and not differences(*manifests)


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
