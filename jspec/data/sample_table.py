"""A choice of samples from some shards. Questions about all of them are answered without reading their tokens."""

import functools
import hashlib
from collections import UserList
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from jspec.data.sample import CorpusSample
from jspec.data.shard import Shard, supervised_ids

_CHUNK = 4096  # Samples handled at once.


class SampleTable:
    """`picks` numbers the chosen samples, counting through all the shards. A number may come more than once."""

    def __init__(self, shards: Sequence[Shard], picks: np.ndarray | None = None):
        self.shards, self._starts = shards, np.cumsum([0, *map(len, shards)])
        self.picks = np.arange(self._starts[-1]) if picks is None else picks

    @classmethod
    def of(cls, samples: Sequence[CorpusSample]) -> "SampleTable":
        if isinstance(samples, LazySamples) and samples.table is not None:
            return samples.table
        return cls([Shard.of(samples)])

    @classmethod
    def joined(cls, tables: Sequence["SampleTable"]) -> "SampleTable":
        starts = np.cumsum([0, *(table._starts[-1] for table in tables)])
        picks = np.concatenate([start + table.picks for start, table in zip(starts, tables, strict=False)])
        return cls([shard for table in tables for shard in table.shards], picks)

    def take(self, which: Any) -> "SampleTable":
        """`which` is a slice, a mask or an array of places."""
        return SampleTable(self.shards, self.picks[which])

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, place: int) -> CorpusSample:
        pick = self.picks[place]
        number = np.searchsorted(self._starts, pick, "right") - 1
        return self.shards[number][pick - self._starts[number]]

    def __iter__(self) -> Iterator[CorpusSample]:
        return map(self.__getitem__, range(len(self)))

    def column(self, name: str) -> pa.Array:
        return pa.concat_arrays([shard.batch[name] for shard in self.shards]).take(self.picks)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([shard.lengths for shard in self.shards])[self.picks]

    @functools.cached_property
    def spans(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For every span: the place of its sample, its start and its end."""
        lists = self.column("spans")
        bounds = lists.flatten().to_numpy()
        return pa.compute.list_parent_indices(lists).to_numpy()[::2], bounds[::2], bounds[1::2]

    def sum_over_spans(self, values: np.ndarray) -> np.ndarray:
        """For each sample, the sum of its spans' `values`."""
        return np.bincount(self.spans[0], values, len(self)).astype(np.int64)

    def supervised_between(self, low: int = 0, high: int | None = None) -> np.ndarray:
        """For each sample, how many of its tokens from `low` up to `high` are supervised."""
        _, starts, ends = self.spans
        return self.sum_over_spans(np.clip(ends, low, high) - np.clip(starts, low, high))

    @property
    def largest_id(self) -> int:
        """In the shards, whether or not its sample is picked."""
        return max(shard.notes["largest_id"] for shard in self.shards)

    def token_counts(self, vocab_size: int) -> np.ndarray:
        """Each shard's own counts, corrected for the samples that are picked more or less often than its others."""
        total = np.zeros(max(vocab_size, self.largest_id + 1), np.int64)
        picked = np.split(np.bincount(self.picks, minlength=self._starts[-1]), self._starts[1:-1])
        for shard, times in zip(self.shards, picked, strict=True):
            usual = np.bincount(times, minlength=1).argmax()
            ids, counts = shard.token_counts
            total[ids] += usual * counts
            for other in np.setdiff1d(times, usual):
                ids = supervised_ids([shard[row] for row in np.flatnonzero(times == other).tolist()])
                total += (other - usual) * np.bincount(ids, minlength=len(total))
        return total

    def digest(self) -> str:
        """What `identity.digest` gives for the list of the samples' digests, as the first release defined it."""
        digests, found = self.column("digest"), hashlib.sha256(b"[")
        for start in range(0, len(self), _CHUNK):
            listed = '", "'.join(digests[start : start + _CHUNK].to_pylist())
            found.update(f'{", " if start else ""}"{listed}"'.encode())
        found.update(b"]")
        return found.hexdigest()[:16]


class LazySamples(UserList[CorpusSample]):
    """A list that reads its samples from a table, until it is changed. It then takes all of them into memory."""

    def __init__(self, source: Any = ()):
        self.table = source if isinstance(source, SampleTable) else None
        if self.table is None:
            self.data = list(source)

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data, self.table = list(self), None
        return self.data

    def __len__(self) -> int:
        return len(self.data if self.table is None else self.table)

    def __iter__(self) -> Iterator[CorpusSample]:
        return iter(self.data if self.table is None else self.table)

    def __getitem__(self, index: Any) -> Any:
        if self.table is None:
            return self.data[index]
        return list(self.table.take(index)) if isinstance(index, slice) else self.table[index]

    def __repr__(self) -> str:
        return f"[{len(self):,} samples]"
