"""Figures with 95% intervals, which can be subtracted and averaged. Every interval in jspec comes from here.

A figure has one or more sources of error: the prompts, the seeds of training, or repeated timings. It keeps each
unit's contribution to the error, so the error that two figures share cancels in their difference.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jspec.engine.requests import Sample

Limits = tuple[float, float]
UNLIMITED, LENGTH, SHARE, RATE = (-np.inf, np.inf), (1.0, np.inf), (0.0, 1.0), (0.0, np.inf)
_TIE = 1e-10  # A spread below this is rounding.


@dataclass(frozen=True)
class Source:
    """One source of error in a figure."""

    moves: np.ndarray  # One for each unit. Their squares add up to the variance.
    freedom: float  # Degrees of freedom, for Student's distribution.

    @property
    def variance(self) -> float:
        return float(np.square(self.moves).sum())

    @property
    def half_width(self) -> float:
        from scipy import special  # Slow to import, and `generate` never needs it.

        return float(special.stdtrit(min(self.freedom, 1e9), 0.975) * np.sqrt(self.variance))

    @classmethod
    def of_mean(cls, values: np.ndarray) -> "Source":
        count = len(values)
        return cls((values - values.mean()) / np.sqrt(count * (count - 1)), count - 1)

    @classmethod
    def of_sum(cls, terms: Sequence["Source"]) -> "Source":
        """Terms on separate units pool their degrees of freedom, by Welch's rule. Terms on the same units gain none."""
        moves, variances = np.array([one.moves for one in terms]), np.array([one.variance for one in terms])
        freedoms = np.array([one.freedom for one in terms])
        are_separate = np.count_nonzero(moves, axis=0).max() == 1
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum() if are_separate else freedoms.min()
        return cls(moves.sum(axis=0), float(freedom))


@dataclass(frozen=True)
class Estimate:
    value: float
    sources: Mapping[Hashable, Source] = field(default_factory=dict)  # Empty if the error is unknown.
    limits: Limits = UNLIMITED  # The figure's range.

    def __repr__(self) -> str:
        return f"Estimate(value={self.value}, interval={self.interval})"

    def __sub__(self, other: "Estimate") -> "Estimate":
        difference = _weighted_sum([self, other], [1, -1])
        if self.limits != SHARE or other.limits != SHARE or difference.interval is None:
            return difference
        # Two methods pass and fail on mostly the same prompts, and so few disagreements understate the spread. Bonett
        # and Price's remedy is one more disagreement in each direction.
        units = 1 + max(source.freedom for source in difference.sources.values())
        unseen = Source(np.array([-1, 1]) / units, np.inf)
        return Estimate(difference.value, {**difference.sources, "unseen": unseen}, (-1.0, 1.0))

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        """None if there is one unit, or all units tie: their spread is then unknown."""
        # Half-widths add in quadrature. Welch's rule across sources covers too seldom with three seeds of training.
        half, value = float(np.linalg.norm([source.half_width for source in self.sources.values()])), self.value
        if half <= _TIE * max(1.0, abs(value)):
            return None
        if self.limits == RATE:  # Errors in a rate multiply, so its interval is symmetric in the logarithm.
            ends = value * np.exp(np.array([-half, half]) / value)
        elif self.limits == SHARE and 0 < value < 1:  # Wilson's interval, at the sample size that has this spread.
            pull = half**2 / (value * (1 - value))
            ends = (value + pull / 2 + np.array([-1, 1]) * np.hypot(half, pull / 2)) / (1 + pull)
        else:
            ends = np.array([value - half, value + half])
        low, high = np.clip(ends, *self.limits)
        return float(low), float(high)


def mean(estimates: Sequence[Estimate]) -> Estimate:
    limits = {estimate.limits for estimate in estimates}
    found = _weighted_sum(estimates, [1 / len(estimates)] * len(estimates))
    return replace(found, limits=limits.pop()) if len(limits) == 1 else found


def _weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    value, terms = 0.0, dict[Hashable, list[Source]]()
    for estimate, weight in zip(estimates, weights, strict=True):
        value += weight * estimate.value
        for key, source in estimate.sources.items():
            terms.setdefault(key, []).append(replace(source, moves=weight * source.moves))
    is_known = all(estimate.sources for estimate in estimates)
    return Estimate(value, {key: Source.of_sum(own) for key, own in terms.items() if is_known})


def geometric_mean(timings: Sequence[float]) -> Estimate:
    """Of independent timings of one rate or speed-up."""
    logs = np.log(timings)
    value = float(np.exp(logs.mean()))
    return Estimate(value, {tuple(timings): Source.of_mean(value * logs)} if len(logs) > 1 else {}, RATE)


class Units:
    """A run's prompts as independent units. A prompt's turns and samples are one unit, and so are all prompts whose
    first turn is the same, since copies of a prompt say nothing new about other prompts.

    Args:
        samples: Those of one run.
        name: Of its set of prompts. Figures on different sets are independent.
    """

    def __init__(self, samples: Iterable[Sample], name: str = ""):
        firsts: dict[str, Hashable] = {}
        for sample in sorted(samples, key=lambda sample: (str(sample.id), sample.turn)):
            firsts.setdefault(str(sample.id), tuple(sample.prompt_ids) or str(sample.id))
        numbers = {tokens: number for number, tokens in enumerate(dict.fromkeys(firsts.values()))}
        self._unit_of, self._count = {id: numbers[tokens] for id, tokens in firsts.items()}, len(numbers)
        self._key = (name, np.array([*self._unit_of.values()]).tobytes())

    def ratio(self, samples: Sequence[Sample], above: Any, below: Any, limits: Limits) -> Estimate | None:
        """The sum of `above` over that of `below`, which has counts. Each has a number for every one of `samples`.

        The error is the jackknife's: how far the ratio moves when each unit is left out. Units of unequal weight are
        worth fewer equal ones, so the degrees of freedom come from Kish's effective number.
        """
        if not np.any(below):
            return None
        units = [self._unit_of[str(sample.id)] for sample in samples]
        above, below = np.bincount(units, above, self._count), np.bincount(units, below, self._count)
        value, count = float(above.sum() / below.sum()), np.count_nonzero(below)
        if count < 2:
            return Estimate(value, {}, limits)
        moves = (above - value * below) / (below.sum() - below) * np.sqrt((count - 1) / count)
        effective = float(below.sum() ** 2 / np.square(below).sum())
        return Estimate(value, {self._key: Source(moves, max(1.0, effective - 1))}, limits)
