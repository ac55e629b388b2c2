"""Figures with 95% intervals, which can be subtracted and averaged.

Prompts are resampled. Seeds of sampling are pooled within each prompt first: their noise is independent from prompt to
prompt, so resampling covers it. A seed of training moves all prompts together, so its variance is added.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

RESAMPLES, FEW_PROMPTS = 2000, 30
Limits = tuple[float, float]
UNLIMITED, LENGTH, SHARE = (-np.inf, np.inf), (1.0, np.inf), (0.0, 1.0)


@dataclass(frozen=True)
class Estimate:
    value: float
    resampled: np.ndarray | None  # The value in each resample. Figures on the same prompts share their resamples.
    by_head: Mapping[tuple[str, ...], np.ndarray] = field(default_factory=dict)  # Each set of heads' own values.
    limits: Limits = UNLIMITED  # What the figure can be at all. A stretched interval would reach beyond.

    def __sub__(self, other: "Estimate") -> "Estimate":
        return _weighted_sum([self, other], [1, -1])

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        if self.resampled is None:
            return None
        ends = np.percentile(self.resampled, [2.5, 97.5]) - self.value
        if self.by_head:
            from scipy import stats  # Slow to import, and `generate` never needs it.

            # Reaches add in squares. Welch's rule gives narrower intervals, but covers too seldom with three seeds.
            reaches = [stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) for values in self.by_head.values()]
            ends = np.array([-1, 1]) * np.sqrt(ends**2 + np.square(reaches).sum())
        low, high = np.clip(self.value + ends, *self.limits)
        return float(low), float(high)


def mean(estimates: Sequence[Estimate]) -> Estimate:
    return replace(_weighted_sum(estimates, [1 / len(estimates)] * len(estimates)), limits=estimates[0].limits)


def _weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    value, resampled, by_head = 0.0, np.zeros(RESAMPLES), dict[tuple[str, ...], np.ndarray]()
    for estimate, weight in zip(estimates, weights, strict=True):
        value += weight * estimate.value
        resampled += 0 if estimate.resampled is None else weight * estimate.resampled
        for heads, values in estimate.by_head.items():  # What two figures of the same heads share cancels.
            by_head[heads] = by_head.get(heads, 0) + weight * values
    return Estimate(value, None if any(one.resampled is None for one in estimates) else resampled, by_head)


def ratio(above: np.ndarray, below: np.ndarray, stream: int = 0) -> Estimate | None:
    """The sum of `above` over that of `below`, which has counts. Each has a number for every prompt.

    Sets of prompts that are independent of each other need different `stream`s.
    """
    if not below.any():
        return None
    value = float(above.sum() / below.sum())
    if len(below) < 2:
        return Estimate(value, None)
    # A few resamples at a time become floats, which then stay in the processor's cache.
    blocks, sides = np.split(_times_drawn(len(below), stream), 20), np.column_stack([above, below]).astype(float)
    tops, bottoms = np.vstack([block.astype(float) @ sides for block in blocks]).T
    return Estimate(value, np.where(bottoms > 0, tops / np.maximum(bottoms, 1), value))


def widened(estimate: Estimate, prompts: int) -> Estimate:
    """A bootstrap on few prompts is too narrow, so it is stretched to the width of Student's interval."""
    if estimate.resampled is None or prompts >= FEW_PROMPTS:
        return estimate
    if prompts < 2:
        return replace(estimate, resampled=None)
    from scipy import stats

    stretch = np.sqrt(prompts / (prompts - 1)) * stats.t.ppf(0.975, prompts - 1) / stats.norm.ppf(0.975)
    return replace(estimate, resampled=estimate.value + stretch * (estimate.resampled - estimate.value))


@functools.lru_cache(maxsize=16)
def _times_drawn(prompts: int, stream: int) -> np.ndarray:
    """How often each resample draws each prompt. They are SciPy's draws, kept since a report needs thousands."""
    rng = np.random.default_rng(stream)
    drawn = (np.bincount(rng.integers(0, prompts, prompts), minlength=prompts) for _ in range(RESAMPLES))
    return np.array([counts.astype(np.uint8) for counts in drawn])
