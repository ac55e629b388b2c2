"""Pack samples into rows of one length, and choose the rows of each step."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Int

from jspec.models.corpus import CorpusSample
from jspec.pytrees import Record

PADDING = -1


class Rows(Record):
    tokens: Int[Array, "*B T"]
    positions: Int[Array, "*B T"]  # From 0 in each sample.
    samples: Int[Array, "*B T"]  # Which of the row's samples a token belongs to, or PADDING.
    supervised: Bool[Array, "*B T"]


def pack(samples: Sequence[CorpusSample], length: int) -> Rows:
    """Longest first, each sample into the fullest row with room for it. The arrays are NumPy's."""
    contents: list[list[CorpusSample]] = []
    room: list[tuple[int, int]] = []  # Free tokens and row, sorted.
    for sample in sorted(samples, key=lambda sample: -len(sample.token_ids)):
        size = min(len(sample.token_ids), length)
        place = bisect.bisect_left(room, (size, 0))
        free, row = room.pop(place) if place < len(room) else (length, len(contents))
        if row == len(contents):
            contents.append([])
        contents[row].append(sample)
        bisect.insort(room, (free - size, row))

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


def rows_for_step(step: int, per_step: int, total: int, seed: int) -> np.ndarray:
    """Each epoch is a fresh shuffle. This depends on nothing but its arguments, so a resume is exact."""
    places = range(step * per_step, (step + 1) * per_step)
    return np.array([_shuffle(total, seed, place // total)[place % total] for place in places])


@functools.lru_cache(maxsize=2)
def _shuffle(total: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(total)
