"""Acceptance metrics. All of them are functions of the rows of samples.jsonl."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.data.prompts import SPEC_BENCH_GROUPS
from jspec.engine.requests import Sample

POSITION_BUCKET = 16
LOOP_TOKENS, LOOP_REPEATS = 16, 3
RESAMPLES = 2000


def acceptance_length(samples: Iterable[Sample]) -> float | None:
    """Tokens emitted by rounds, divided by rounds, pooled over the samples. None with no rounds."""
    rounds = [count for sample in samples if sample.ok for count in sample.rounds]
    return sum(rounds) / len(rounds) if rounds else None


def is_looping(token_ids: Sequence[int]) -> bool:
    """Whether some run of 16 tokens occurs three times or more."""
    return length_before_loop(token_ids) < len(token_ids)


def length_before_loop(token_ids: Sequence[int]) -> int:
    """The length of the text before the first run of 16 tokens that occurs for a third time."""
    runs = Counter[tuple[int, ...]]()
    for start in range(len(token_ids) - LOOP_TOKENS + 1):
        run = tuple(token_ids[start : start + LOOP_TOKENS])
        runs[run] += 1
        if runs[run] == LOOP_REPEATS:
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


def _interval(columns: np.ndarray, statistic: Callable[..., np.ndarray]) -> tuple[float, float] | None:
    """A seeded 95% percentile bootstrap over prompts, which are the rows of `columns`."""
    if len(columns) < 2:
        return None
    from scipy import stats  # Slow to import, and `generate` never needs it.

    def of_sums(*resampled: np.ndarray, axis: int) -> np.ndarray:
        return statistic(*(np.maximum(column.sum(axis=axis), 1) for column in resampled))

    rng = np.random.default_rng(0)
    result = stats.bootstrap(
        tuple(columns.T), of_sums, paired=True, n_resamples=RESAMPLES, batch=100, method="percentile", rng=rng
    )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def acceptance_interval(samples: Iterable[Sample]) -> tuple[float, float] | None:
    return _interval(np.array([total for total in _totals(samples).values() if total[1]]), np.divide)


@dataclass(frozen=True)
class Difference:
    """One method's acceptance length less another's, with a paired 95% interval over prompts."""

    value: float | None
    interval: tuple[float, float] | None


def paired_difference(first: Sequence[Sample], second: Sequence[Sample]) -> Difference:
    prompts = [{str(sample.id): sample.prompt_ids for sample in side if sample.turn == 0} for side in (first, second)]
    differing = sorted(id for id in prompts[0].keys() | prompts[1] if prompts[0].get(id) != prompts[1].get(id))
    require(
        not differing,
        f"A paired comparison needs the same prompts on both sides, but {len(differing)} differ, "
        f"such as {', '.join(differing[:3])}.",
    )
    ours, theirs = acceptance_length(first), acceptance_length(second)
    if ours is None or theirs is None:
        return Difference(None, None)
    left, right = _totals(first), _totals(second)
    columns = np.array([left[id] + right[id] for id in left if left[id][1] or right[id][1]])
    return Difference(ours - theirs, _interval(columns, lambda a, b, c, d: a / b - c / d))


def summarise(samples: Sequence[Sample]) -> dict[str, Any]:
    good = [sample for sample in samples if sample.ok]
    rounds = np.array([count for sample in good for count in sample.rounds], int)
    per_prompt = [tokens / count for tokens, count in _totals(good).values() if count]
    steady = [sample for sample in good if not is_looping(sample.token_ids)]
    compared = [sample.same_as_plain for sample in good if sample.same_as_plain is not None]
    experts = [count for sample in good for count in sample.experts or ()]
    by_position = defaultdict(list)
    for sample in good:
        for start, count in zip(np.cumsum([1, *sample.rounds]).tolist(), sample.rounds, strict=False):
            by_position[start - start % POSITION_BUCKET].append(count)

    def by(key: Callable[[Sample], str | None]) -> dict[str, float | None]:
        return {name: acceptance_length(group) for name, group in _grouped(good, key).items()}

    is_spec_bench = all(sample.category in SPEC_BENCH_GROUPS for sample in good)
    return {
        "acceptance_length": acceptance_length(good),
        "acceptance_interval": acceptance_interval(good),
        "acceptance_per_prompt": float(np.mean(per_prompt)) if per_prompt else None,
        "acceptance_without_loops": acceptance_length(steady),
        "looping_share": 1 - len(steady) / len(good) if good else None,
        "identical_share": float(np.mean(compared)) if compared else None,
        "by_category": by(lambda sample: sample.category),
        "by_group": by(lambda sample: SPEC_BENCH_GROUPS[str(sample.category)]) if is_spec_bench else {},
        "by_depth": [float((rounds > depth).mean()) for depth in range(1, rounds.max(initial=1))],
        "by_position": {str(start): float(np.mean(counts)) for start, counts in sorted(by_position.items())},
        "samples": len(good),
        "errors": sum(sample.finish_reason == "error" for sample in samples),
        "cancelled": sum(sample.finish_reason == "cancelled" for sample in samples),
        "new_tokens": sum(len(sample.token_ids) for sample in good),
        "rounds": len(rounds),
        "experts_per_round": float(np.mean(experts)) if experts else None,
        "truncated_samples": sum(bool(sample.truncated) for sample in samples),
        "truncated_tokens": sum(sample.truncated or 0 for sample in samples),
    }
