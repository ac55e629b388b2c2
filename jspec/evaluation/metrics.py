"""Acceptance metrics. All of them are functions of the rows of samples.jsonl."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.data.prompts import SPEC_BENCH_GROUPS
from jspec.engine.requests import Sample
from jspec.evaluation.estimates import LENGTH, Estimate, Units

POSITION_BUCKET = 16
LOOP_TOKENS, LOOP_REPEATS = 16, 3


def heading(key: str) -> str:
    """A figure's name in tables and plots. It is its key in summary.json, spelled as words."""
    return key.replace("_", " ").replace("speedup", "speed-up").replace("log likelihood", "log-likelihood")


def acceptance_length(samples: Iterable[Sample]) -> float | None:
    """Tokens emitted by rounds, divided by rounds, pooled over the samples. None with no rounds."""
    rounds = [count for sample in samples if sample.ok for count in sample.rounds]
    return sum(rounds) / len(rounds) if rounds else None


def log_likelihood(sample: Sample) -> float | None:
    """The mean of the target's log-probabilities of its tokens."""
    return _mean(sample.logprobs or ())


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def is_looping(token_ids: Sequence[int]) -> bool:
    """Whether some run of 16 tokens occurs three times or more."""
    return length_before_loop(token_ids) < len(token_ids)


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


def _grouped(samples: Iterable[Sample], key: Callable[[Sample], str | None]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        if (name := key(sample)) is not None:
            groups[name].append(sample)
    return groups


def _totals(samples: Iterable[Sample]) -> dict[str, tuple[int, int]]:
    """Tokens and rounds for each prompt, with its turns taken together."""
    by_prompt = _grouped(samples, lambda sample: str(sample.id))
    rounds = {id: [count for turn in turns if turn.ok for count in turn.rounds] for id, turns in by_prompt.items()}
    return {id: (sum(counts), len(counts)) for id, counts in rounds.items()}


def _acceptance(samples: Sequence[Sample], units: Units) -> Estimate | None:
    sums = np.zeros((2, len(units.places)))
    for id, total in _totals(samples).items():
        sums[:, units.places[id]] = total
    return units.ratio(sums[0], sums[1], LENGTH)


def acceptance_interval(samples: Sequence[Sample]) -> tuple[float, float] | None:
    found = _acceptance(samples, Units(samples))
    return found.interval if found else None


@dataclass(frozen=True)
class Difference:
    """One method's acceptance length less another's, with a paired 95% interval over prompts."""

    value: float | None
    interval: tuple[float, float] | None


def require_same_prompts(first: Sequence[Sample], second: Sequence[Sample]) -> None:
    prompts = [{str(sample.id): sample.prompt_ids for sample in side if sample.turn == 0} for side in (first, second)]
    differing = sorted(id for id in prompts[0].keys() | prompts[1] if prompts[0].get(id) != prompts[1].get(id))
    require(
        not differing,
        f"A paired comparison needs the same prompts on both sides, but {len(differing)} differ, "
        f"such as {', '.join(differing[:3])}.",
    )


def paired_difference(first: Sequence[Sample], second: Sequence[Sample]) -> Difference:
    require_same_prompts(first, second)
    units = Units([*first, *second])
    ours, theirs = _acceptance(first, units), _acceptance(second, units)
    if ours is None or theirs is None:
        return Difference(None, None)
    difference = ours - theirs
    return Difference(difference.value, difference.interval)


def summarise(samples: Sequence[Sample]) -> dict[str, Any]:
    good = [sample for sample in samples if sample.ok]
    rounds = np.array([count for sample in good for count in sample.rounds], int)
    per_prompt = [tokens / count for tokens, count in _totals(good).values() if count]
    steady = [sample for sample in good if not is_looping(sample.token_ids)]
    compared = [sample.same_as_plain for sample in good if sample.same_as_plain is not None]
    experts = [count for sample in good for count in sample.experts or ()]
    by_position, by_context = defaultdict(list), defaultdict(list)
    for sample in good:
        for start, count in zip(np.cumsum([1, *sample.rounds]).tolist(), sample.rounds, strict=False):
            by_position[start - start % POSITION_BUCKET].append(count)
            by_context[1 << (len(sample.prompt_ids) + start).bit_length() - 1].append(count)
    reached = [int((rounds > depth).sum()) for depth in range(rounds.max(initial=1))]

    def by(key: Callable[[Sample], str | None]) -> dict[str, float | None]:
        return {name: acceptance_length(group) for name, group in _grouped(good, key).items()}

    is_spec_bench = all(sample.category in SPEC_BENCH_GROUPS for sample in good)
    return {
        "acceptance_length": acceptance_length(good),
        "acceptance_interval": acceptance_interval(samples),
        "acceptance_per_prompt": float(np.mean(per_prompt)) if per_prompt else None,
        "acceptance_per_sample": _mean(acceptance_length([sample]) for sample in good),
        "acceptance_without_loops": acceptance_length(steady),
        "looping_share": 1 - len(steady) / len(good) if good else None,
        "identical_share": float(np.mean(compared)) if compared else None,
        "by_category": by(lambda sample: sample.category),
        "by_group": by(lambda sample: SPEC_BENCH_GROUPS[str(sample.category)]) if is_spec_bench else {},
        "by_depth": [count / len(rounds) for count in reached[1:]],
        "conditional_by_depth": [deeper / count for count, deeper in itertools.pairwise(reached)],
        "by_position": {str(start): float(np.mean(counts)) for start, counts in sorted(by_position.items())},
        "by_context": {str(start): float(np.mean(counts)) for start, counts in sorted(by_context.items())},
        "log_likelihood": _mean(map(log_likelihood, good)),
        "plain_log_likelihood": _mean(sample.plain_log_likelihood for sample in good),
        "score": _mean(sample.score for sample in good),
        "plain_score": _mean(sample.plain_score for sample in good),
        "samples": len(good),
        "errors": sum(sample.finish_reason == "error" for sample in samples),
        "cancelled": sum(sample.finish_reason == "cancelled" for sample in samples),
        "new_tokens": sum(len(sample.token_ids) for sample in good),
        "rounds": len(rounds),
        "experts_per_round": float(np.mean(experts)) if experts else None,
        "truncated_samples": sum(bool(sample.truncated) for sample in samples),
        "truncated_tokens": sum(sample.truncated or 0 for sample in samples),
    }
