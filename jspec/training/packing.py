"""Pack samples into rows of one length, and choose the rows and draft tokens of each step.

The plan is made from lengths and spans alone. Tokens are read only when a step asks for its rows.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Int

from jspec.common.pytrees import Record
from jspec.data.sample import CorpusSample
from jspec.data.sample_table import SampleTable

PADDING = -1
_KEY_COST = 0.1  # The work of a token that gives only a key and a value, against one that is unrolled.
_GROUP = 2048  # Samples that are packed together. Packing takes time by the square of this.
_GROUPS_AT_ONCE = 128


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


class Packing:
    """Which samples share each row. Rows have about as many anchors, since a step pays for the row with most."""

    def __init__(self, table: SampleTable, length: int, unroll: int = 1):
        self.table, self.length = table, length
        sizes = np.minimum(table.lengths, length)
        costs, anchors = _anchor_counts(table, sizes, unroll)
        budget = _best_budget(sizes, costs, length)
        rows, members, opened = [], [], 0
        for group in _groups(len(table)):
            group = np.take_along_axis(group, np.argsort(-sizes[group], axis=1, kind="stable"), axis=1)
            own = _best_fit(sizes[group], costs[group], length, np.full(len(group), budget))
            ends = opened + np.cumsum(own.max(axis=1) + 1)
            rows.append((own + np.r_[opened, ends[:-1]][:, None]).ravel())
            members.append(group.ravel())
            opened = ends[-1]
        row_of = np.concatenate(rows)
        self._members = np.concatenate(members)[np.argsort(row_of, kind="stable")]
        self._starts = np.r_[0, np.cumsum(np.bincount(row_of))]
        self.supervised = self._row_sums(table.supervised_between(0, length))  # For each row.
        self.most_anchors = min(length, int(self._row_sums(anchors).max()))

    def _row_sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self._members], self._starts[:-1])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def rows(self, which: Sequence[int] | np.ndarray) -> Rows:
        """As NumPy arrays."""
        tokens, positions, owners = (np.full((len(which), self.length), fill, np.int32) for fill in (0, 0, PADDING))
        supervised = np.zeros(tokens.shape, bool)
        for place, row in enumerate(which):
            start = 0
            for number, member in enumerate(self._members[self._starts[row] : self._starts[row + 1]]):
                sample = self.table[member]
                size = min(len(sample.token_ids), self.length)
                span = place, slice(start, start + size)
                tokens[span], supervised[span] = sample.token_ids[:size], sample.supervised[:size]
                positions[span], owners[span] = np.arange(size), number
                start += size
        return Rows(tokens, positions, owners, supervised)  # type: ignore[arg-type]

    def token_counts(self, vocab_size: int) -> np.ndarray:
        """How often each id is supervised in the rows."""
        counts = self.table.token_counts(vocab_size)
        for sample in self.table.take(self.table.lengths > self.length):
            np.subtract.at(counts, sample.token_ids[self.length :][sample.supervised[self.length :]], 1)
        return counts


def pack(samples: Sequence[CorpusSample], length: int, unroll: int = 1) -> Rows:
    """All the rows of a few samples."""
    packing = Packing(SampleTable.of(samples), length, unroll)
    return packing.rows(range(len(packing)))


def _anchor_counts(table: SampleTable, sizes: np.ndarray, unroll: int) -> tuple[np.ndarray, np.ndarray]:
    """What `anchor_mask` marks in each sample alone, and the most that it can mark for that sample in a row.

    They differ where a span begins so early that its anchors wrap around to the end of whatever comes before.
    """
    owners, starts, ends = table.spans
    size = sizes[owners]
    starts, ends = np.minimum(starts, size), np.minimum(ends, size)
    is_real = starts < ends
    owners, starts, ends, size = owners[is_real], starts[is_real], ends[is_real], size[is_real]
    is_first = np.diff(owners, prepend=-1) != 0
    lows = np.maximum(starts - unroll - 1, np.where(is_first, 0, np.roll(ends, 1)))
    wrapped = np.zeros(len(sizes), np.int64)
    wrapped[owners[is_first]] = np.maximum(unroll + 1 - starts[is_first], 0)
    twice = np.maximum(ends - np.maximum(lows, size - wrapped[owners]), 0)
    inside, overlap = (np.bincount(owners, counts, len(sizes)).astype(np.int64) for counts in (ends - lows, twice))
    return inside + np.minimum(wrapped, sizes) - overlap, inside + wrapped


def _best_budget(sizes: np.ndarray, costs: np.ndarray, length: int) -> int:
    """The anchors per row at which the first group is cheapest to train on."""
    fair_share = length * costs.sum() / sizes.sum()
    budgets = np.clip(fair_share * np.linspace(0.7, 1.2, 11), costs.max(), length).astype(int)
    copies = np.tile(np.argsort(-sizes[:_GROUP], kind="stable"), (len(budgets), 1))
    rows = _best_fit(sizes[copies], costs[copies], length, budgets).max(axis=1) + 1
    return int(budgets[np.argmin(rows * (budgets + _KEY_COST * length))])


def _groups(count: int) -> list[np.ndarray]:
    """The samples' places as arrays [groups, samples in a group]."""
    whole, rest = np.split(np.arange(count), [count - count % _GROUP])
    parts = np.split(whole.reshape(-1, _GROUP), range(_GROUPS_AT_ONCE, count // _GROUP, _GROUPS_AT_ONCE))
    return [part for part in (*parts, rest[None]) if part.size]


def _best_fit(sizes: np.ndarray, costs: np.ndarray, length: int, budgets: np.ndarray) -> np.ndarray:
    """In each of G groups at once, give every sample in turn the row with the least budget left that has room."""
    signed, unsigned = (np.int16, np.uint16) if length < 2**15 else (np.int32, np.uint32)
    sizes, costs, groups = sizes.astype(signed), costs.astype(signed), np.arange(len(sizes))
    room, left = (
        np.full(sizes.shape, length, signed),
        np.repeat(budgets.astype(signed)[:, None], sizes.shape[1], axis=1),
    )
    rows, reach = np.zeros(sizes.shape, np.int64), 1
    for turn in range(sizes.shape[1]):
        size, cost = sizes[:, turn], costs[:, turn]
        # Read as unsigned, a negative number is huge. So a row with too little budget or room never wins.
        spare = (left[:, :reach] - cost[:, None]) | ((room[:, :reach] - size[:, None]) & np.iinfo(signed).min)
        rows[:, turn] = row = spare.view(unsigned).argmin(axis=1)
        room[groups, row] -= size
        left[groups, row] -= cost
        reach = max(reach, row.max() + 2)
    return rows


def rows_for_step(step: int, per_step: int, total: int, seed: int) -> np.ndarray:
    """Each epoch is a fresh shuffle. This depends on nothing but its arguments, so a resume is exact."""
    places = range(step * per_step, (step + 1) * per_step)
    return np.array([_shuffle(total, seed, place // total)[place % total] for place in places])


def columns_for_step(
    step: int, count: int, frequency: np.ndarray, in_batch: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` columns of the draft vocabulary: those `in_batch` first, then a draw by frequency. Also the log of how
    many tokens each stands for, which is 1 over its chance of being drawn.

    With that added to their logits, the columns' softmax has the whole vocabulary's total, on average. Without it, a
    rare token is seldom seen unless it is right, and the head learns to guess rare tokens far too often.
    """
    weights = np.log(frequency + 1)
    noisy = weights + np.random.default_rng([seed, step]).gumbel(size=len(frequency))
    order = np.lexsort((noisy, in_batch))
    columns, bar = np.sort(order[-count:]), noisy[order[:-count]].max(initial=-np.inf)
    # The chance of passing the best that was left out (Duffield et al., 2007, "Priority sampling").
    chances = np.where(in_batch[columns], 1, -np.expm1(-np.exp(weights[columns] - bar)))
    return columns.astype(np.int32), -np.log(chances).astype(np.float32)


@functools.lru_cache(maxsize=2)
def _shuffle(total: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(total)
