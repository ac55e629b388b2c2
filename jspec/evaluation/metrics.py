"""The figures that samples give. summary.json, tables and plots all take them from `Figures`."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.data.prompt import SPEED_BENCH
from jspec.data.prompts import SPEC_BENCH_GROUPS
from jspec.engine.requests import Sample
from jspec.evaluation.estimates import LENGTH, SHARE, UNLIMITED, Estimate, Limits, Source, Units

POSITION_BUCKET = 16
LOOP_TOKENS, LOOP_REPEATS = 16, 3


def heading(key: str) -> str:
    """A figure's name in tables and plots. It is its key in summary.json, spelled as words."""
    words = key.replace("_", " ").replace("speedup", "speed-up").replace("speed bench", "SPEED-Bench")
    return words.replace("log likelihood", "log-likelihood")


def acceptance_length(samples: Iterable[Sample]) -> float | None:
    """Tokens emitted by rounds, divided by rounds, pooled over the samples. None with no rounds."""
    tokens, rounds = _totals([sample for sample in samples if sample.ok]).sum(axis=1).tolist()
    return tokens / rounds if rounds else None


def count_rounds(sample: Sample) -> int:
    return len(sample.rounds) if sample.round_count is None else sample.round_count


def _speed_bench_steps(sample: Sample) -> tuple[int, int]:
    """Tokens and steps as NVIDIA's harness counts them: prefill is a step, and an end token is left out."""
    has_ended = sample.finish_reason == "stop"
    last_step = sample.rounds[-1] if sample.rounds else len(sample.token_ids)
    return len(sample.token_ids) - has_ended, 1 + count_rounds(sample) - (has_ended and last_step == 1)


def _totals(samples: Sequence[Sample]) -> np.ndarray:
    """Two rows, with a column for each sample: the tokens that its rounds emitted, and their number."""
    tokens = [len(sample.token_ids) - 1 if sample.round_count else sum(sample.rounds) for sample in samples]
    return np.array([tokens, [count_rounds(sample) for sample in samples]], int)


def round_positions(sample: Sample) -> Iterable[int]:
    """Where each round starts in the reply, and then where the last ends. The first token comes from prefill."""
    return itertools.accumulate(sample.rounds, initial=1)


def log_likelihood(sample: Sample) -> float | None:
    """The mean of the target's log-probabilities of its tokens."""
    return sum(sample.logprobs) / len(sample.logprobs) if sample.logprobs else None


def length_before_loop(token_ids: Sequence[int]) -> int:
    """The length of the text before the first run of 16 tokens that occurs for a third time."""
    runs = list(zip(*(token_ids[offset:] for offset in range(LOOP_TOKENS)), strict=False))
    if len(set(runs)) < len(runs):  # Most texts repeat no run at all, and a large report reads tens of thousands.
        seen = Counter[tuple[int, ...]]()
        for start, run in enumerate(runs):
            seen[run] += 1
            if seen[run] == LOOP_REPEATS:
                return start
    return len(token_ids)


@dataclass(frozen=True)
class Figures:
    """The figures of one method on one set of prompts, each with its interval. One that the samples lack is None."""

    units: Units
    samples: Sequence[Sample]  # Only those that finished.
    heads: Sequence[str]  # For each sample, the weights that drafted it.
    benchmark: str | None = None  # That of the prompts.

    @classmethod
    def of(
        cls, *runs: Sequence[Sample], heads: Sequence[str] = (), prompts: str = "", benchmark: str | None = None
    ) -> "Figures":
        """Pool `runs` that differ only in their seeds. `heads` names each run's weights, and `prompts` their set."""
        good = [(sample, heads[run] if heads else "") for run, own in enumerate(runs) for sample in own if sample.ok]
        return cls(Units(runs[0], prompts), [sample for sample, _ in good], [head for _, head in good], benchmark)

    def split(self, key: Callable[[Sample], Any]) -> dict[Any, "Figures"]:
        """The figures of the samples with each value of `key`. They share units, so their mean has an interval."""
        parts = defaultdict(list)
        for index, sample in enumerate(self.samples):
            parts[key(sample)].append(index)
        return {
            value: replace(self, samples=[self.samples[i] for i in indices], heads=[self.heads[i] for i in indices])
            for value, indices in parts.items()
        }

    def groups(self) -> dict[str, "Figures"]:
        """Spec-Bench's groups. Other prompts have none."""
        groups = self.split(lambda sample: SPEC_BENCH_GROUPS.get(str(sample.category)))
        return {} if None in groups or self.benchmark else groups

    @property
    def has_each_round(self) -> bool:
        """Whether the length of every round is known. Figures by depth, position or context need that."""
        return not any(sample.round_count for sample in self.samples)

    def acceptance_length(self) -> Estimate | None:
        tokens, rounds = _totals(self.samples)
        return self._ratio(tokens, rounds, LENGTH)

    def acceptance_per_prompt(self) -> Estimate | None:
        return self._mean_of_conversations(*_totals(self.samples))

    def speed_bench_length(self) -> Estimate | None:
        """The figure that SPEED-Bench publishes. Other prompts have none."""
        if self.benchmark != SPEED_BENCH or not self.samples:
            return None
        return self._mean_of_conversations(*np.array([*map(_speed_bench_steps, self.samples)]).T)

    def _mean_of_conversations(self, tokens: np.ndarray, steps: np.ndarray) -> Estimate | None:
        """The mean of each conversation's tokens per step, with its turns pooled. Its first turn stands for it."""
        latest: dict[tuple[str, int], int] = {}
        firsts = np.zeros(len(self.samples), int)
        for index, sample in enumerate(self.samples):
            if (key := (str(sample.id), sample.sample_index)) not in latest or not sample.turn:
                latest[key] = index
            firsts[index] = latest[key]
        tokens, steps = (np.bincount(firsts, counts, len(firsts)) for counts in (tokens, steps))
        return self._ratio(tokens / np.maximum(steps, 1), steps > 0, LENGTH)

    def acceptance_per_sample(self) -> Estimate | None:
        return self.mean(lambda sample: acceptance_length([sample]), LENGTH)

    def log_likelihood(self) -> Estimate | None:
        return self.mean(log_likelihood, (-np.inf, 0.0))

    def score(self) -> Estimate | None:
        is_pass_or_fail = all(sample.score in (0, 1, None) for sample in self.samples)
        return self.mean(lambda sample: sample.score, SHARE if is_pass_or_fail else UNLIMITED)

    def mean(self, value_of: Callable[[Sample], float | None], limits: Limits = UNLIMITED) -> Estimate | None:
        """Over the samples that have a value."""
        values = [value_of(sample) for sample in self.samples]
        return self._ratio([value or 0 for value in values], [value is not None for value in values], limits)

    def by_depth(self, conditional: bool = False) -> dict[int, Any]:
        """The share of rounds that accepted a node at each depth: of all, or of those that accepted the one above."""
        owner, emitted, _ = self._rounds
        reached = [np.bincount(owner, emitted > depth, len(self.samples)) for depth in range(emitted.max(initial=1))]
        return {
            depth: self._ratio(reached[depth], reached[depth - 1 if conditional else 0], SHARE)
            for depth in range(1, len(reached))
        }

    def by_position(self, bucket: int = POSITION_BUCKET) -> dict[int, Any]:
        _, _, position = self._rounds
        return self._acceptance_by(position - position % bucket)

    def by_context(self) -> dict[int, Any]:
        return self._acceptance_by(self._contexts)

    def rounds_by_context(self) -> Counter[int]:
        return Counter(self._contexts.tolist())

    def by_version(self) -> dict[int, Any]:
        """By the version of the weights that each round ran with."""
        owner, _, position = self._rounds
        versions = [sample.versions or [0] * len(sample.token_ids) for sample in self.samples]
        return self._acceptance_by(np.array([versions[one][at] for one, at in zip(owner, position, strict=True)], int))

    @property
    def _contexts(self) -> np.ndarray:
        """For each round, the tokens of prompt and reply before it, rounded down to a power of two."""
        owner, _, position = self._rounds
        context = np.array([len(sample.prompt_ids) for sample in self.samples], int)[owner] + position
        return 2 ** np.log2(context).astype(int)

    @functools.cached_property
    def _rounds(self) -> np.ndarray:
        """Three rows, with a column for each round: its sample's index, its tokens, and its position in the reply."""
        columns = [
            (index, count, position)
            for index, sample in enumerate(self.samples)
            for count, position in zip(sample.rounds, round_positions(sample), strict=False)
        ]
        return np.array(columns if self.has_each_round else [], np.int32).reshape(-1, 3).T

    def _acceptance_by(self, labels: np.ndarray) -> dict[int, Any]:
        """The acceptance length of the rounds with each label."""
        owner, emitted, _ = self._rounds
        values, rows = np.unique(labels, return_inverse=True)
        sums = np.zeros((len(values), len(self.samples), 2))
        np.add.at(sums, (rows, owner), np.column_stack([emitted, np.ones_like(emitted)]))
        return {int(value): self._ratio(own[:, 0], own[:, 1], LENGTH) for value, own in zip(values, sums, strict=True)}

    def _ratio(self, above: Any, below: Any, limits: Limits) -> Estimate | None:
        """Seeds of sampling are pooled within each prompt. Their noise is independent from prompt to prompt, so the
        prompts' spread covers it. A seed of training moves all prompts together, so it is a source of its own.
        """
        found = self.units.ratio(self.samples, above, below, limits)
        if found is None or not found.sources or len(set(self.heads)) == 1:
            return found
        heads, head_of = np.unique(self.heads, return_inverse=True)
        above, below = np.bincount(head_of, above), np.bincount(head_of, below)
        if not below.all():
            return found
        return replace(found, sources={**found.sources, tuple(heads): Source.of_mean(above / below)})


def acceptance_by_version(samples: Iterable[Sample]) -> dict[int, Estimate]:
    """The acceptance length under each version of an engine's weights.

    Args:
        samples: Finished ones, from any number of calls. A reply that an update came into counts under both versions.

    Returns:
        For each version, in order: a `value`, and its 95% `interval` over prompts.
    """
    samples, numbers = list(samples), dict[Any, int]()
    # Each call counts its ids from 0, so a prompt is known by the tokens of its first turn.
    opening: dict[Any, int] = {}
    for place, sample in enumerate(samples):
        if not sample.turn or sample.id not in opening:
            opening[sample.id] = numbers.setdefault(tuple(sample.prompt_ids), len(numbers))
        samples[place] = replace(sample, id=opening[sample.id])
    return Figures.of(samples).by_version()


def require_same_prompts(first: Sequence[Sample], second: Sequence[Sample]) -> None:
    prompts = [{str(sample.id): sample.prompt_ids for sample in side if sample.turn == 0} for side in (first, second)]
    differing = sorted(id for id in prompts[0].keys() | prompts[1] if prompts[0].get(id) != prompts[1].get(id))
    require(
        not differing,
        f"A paired comparison needs the same prompts on both sides, but {len(differing)} differ, "
        f"such as {', '.join(differing[:3])}.",
    )


def summarise(samples: Sequence[Sample], benchmark: str | None = None) -> dict[str, Any]:
    def value(estimate: Estimate | None) -> float | None:
        return estimate.value if estimate else None

    def lengths(parts: dict[Any, Figures]) -> dict[str, float | None]:
        return {name: acceptance_length(part.samples) for name, part in parts.items() if name is not None}

    def by_category(figure: Callable[[Figures], Estimate | None]) -> dict[str, float]:
        return {name: one.value for name, part in categories.items() if name is not None and (one := figure(part))}

    figures = Figures.of(samples, benchmark=benchmark)
    good, acceptance = figures.samples, figures.acceptance_length()
    categories, speed_bench = figures.split(lambda sample: sample.category), figures.speed_bench_length()
    steady = [sample for sample in good if length_before_loop(sample.token_ids) == len(sample.token_ids)]
    nodes = [count for sample in good for count in sample.nodes or ()]
    experts = [count for sample in good for count in sample.experts or ()]
    by_context = figures.by_context()
    by_round = {
        "by_depth": [share.value for share in figures.by_depth().values()],
        "conditional_by_depth": [share.value for share in figures.by_depth(conditional=True).values()],
        "by_position": {str(start): length.value for start, length in figures.by_position().items()},
        "by_context": {str(start): length.value for start, length in by_context.items()},
        "intervals_by_context": {str(start): length.interval for start, length in by_context.items()},
        "rounds_by_context": {str(start): count for start, count in sorted(figures.rounds_by_context().items())},
    }
    return {
        "acceptance_length": value(acceptance),
        "acceptance_interval": acceptance and acceptance.interval,
        "acceptance_per_prompt": value(figures.acceptance_per_prompt()),
        "acceptance_per_sample": value(figures.acceptance_per_sample()),
        "acceptance_without_loops": acceptance_length(steady),
        "looping_share": 1 - len(steady) / len(good) if good else None,
        "identical_share": value(figures.mean(lambda sample: sample.same_as_plain)),
        "by_category": lengths(categories),
        "per_prompt_by_category": by_category(Figures.acceptance_per_prompt),
        "speed_bench_length": value(speed_bench),
        "speed_bench_interval": speed_bench and speed_bench.interval,
        "speed_bench_by_category": by_category(Figures.speed_bench_length),
        "by_group": lengths(figures.groups()),
        **(by_round if figures.has_each_round else dict.fromkeys(by_round)),
        "log_likelihood": value(figures.log_likelihood()),
        "plain_log_likelihood": value(figures.mean(lambda sample: sample.plain_log_likelihood)),
        "score": value(figures.score()),
        "plain_score": value(figures.mean(lambda sample: sample.plain_score)),
        "samples": len(good),
        "errors": sum(sample.finish_reason == "error" for sample in samples),
        "cancelled": sum(sample.finish_reason == "cancelled" for sample in samples),
        "new_tokens": sum(len(sample.token_ids) for sample in good),
        "rounds": sum(map(count_rounds, good)),
        "nodes_per_round": float(np.mean(nodes)) if nodes else None,
        "experts_per_round": float(np.mean(experts)) if experts else None,
        "truncated_samples": sum(bool(sample.truncated) for sample in samples),
        "truncated_tokens": sum(sample.truncated or 0 for sample in samples),
    }
