"""Pack samples into rows of one length, and choose the rows and draft tokens of each step."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Int

from jspec.common.pytrees import Record
from jspec.data.corpus import CorpusSample

PADDING = -1
_KEY_COST = 0.1  # The work of a token that gives only a key and a value, against one that is unrolled.
_PACKED_TOGETHER = 2048  # Samples. Packing takes time by the square of this.


class Rows(Record):
    tokens: Int[Array, "*B T"]
    positions: Int[Array, "*B T"]  # From 0 in each sample.
    samples: Int[Array, "*B T"]  # Which of the row's samples a token belongs to, or PADDING.
    supervised: Bool[Array, "*B T"]


def anchor_mask(supervised: Bool[Array | np.ndarray, "*B T"], unroll: int) -> Bool[Array, "*B T"]:
    """The anchors, which are the tokens that the head must draft from: those supervised, and the few before that draft
    them.
    """
    roll = supervised.__array_namespace__().roll
    return functools.reduce(operator.or_, (roll(supervised, -shift, axis=-1) for shift in range(unroll + 2)))


def pack(samples: Sequence[CorpusSample], length: int, unroll: int = 1) -> Rows:
    """Rows of NumPy arrays, each with about as many anchors, since a step pays for the row with most."""
    sizes = np.array([min(len(sample.token_ids), length) for sample in samples])
    costs = np.array([anchor_mask(sample.supervised[:length], unroll).sum() for sample in samples])
    groups = np.split(np.arange(len(samples)), range(_PACKED_TOGETHER, len(samples), _PACKED_TOGETHER))

    def work(budget: int) -> float:
        return len(_bins(sizes[groups[0]], costs[groups[0]], length, budget)) * (budget + _KEY_COST * length)

    fair_share = length * costs.sum() / sizes.sum()
    budget = min(np.clip(fair_share * np.linspace(0.7, 1.2, 11), costs.max(), length).astype(int), key=work)
    contents = [
        [samples[index] for index in group[row]]
        for group in groups
        for row in _bins(sizes[group], costs[group], length, budget)
    ]

    tokens, positions, owners = (np.full((len(contents), length), fill, np.int32) for fill in (0, 0, PADDING))
    supervised = np.zeros(tokens.shape, bool)
    for row, members in enumerate(contents):
        start = 0
        for number, sample in enumerate(members):
            size = min(len(sample.token_ids), length)
            span = row, slice(start, start + size)
            tokens[span], supervised[span] = sample.token_ids[:size], sample.supervised[:size]
            positions[span], owners[span] = np.arange(size), number
            start += size
    return Rows(tokens, positions, owners, supervised)  # type: ignore[arg-type]


def _bins(sizes: np.ndarray, costs: np.ndarray, length: int, budget: int) -> list[list[int]]:
    """Longest first, each into the row with the least budget left that has room for it."""
    rows: list[list[int]] = [[] for _ in sizes]
    room, left = np.full(len(sizes), length), np.full(len(sizes), budget)
    for index in np.argsort(-sizes, kind="stable"):
        row = np.argmin(np.where((room >= sizes[index]) & (left >= costs[index]), left, budget + 1))
        rows[row].append(index)
        room[row], left[row] = room[row] - sizes[index], left[row] - costs[index]
    return [row for row in rows if row]


def rows_for_step(step: int, per_step: int, total: int, seed: int) -> np.ndarray:
    """Each epoch is a fresh shuffle. This depends on nothing but its arguments, so a resume is exact."""
    places = range(step * per_step, (step + 1) * per_step)
    return np.array([_shuffle(total, seed, place // total)[place % total] for place in places])


def columns_for_step(step: int, count: int, frequency: np.ndarray, in_batch: np.ndarray, seed: int) -> np.ndarray:
    """`count` columns of the draft vocabulary: those `in_batch` first, then a draw by frequency."""
    noisy = np.log(frequency + 1) + np.random.default_rng([seed, step]).gumbel(size=len(frequency))
    return np.sort(np.lexsort((noisy, in_batch))[-count:]).astype(np.int32)


@functools.lru_cache(maxsize=2)
def _shuffle(total: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(total)
