"""A choice of samples from some shards. Its totals are found without reading the samples' tokens."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from jspec.data.sample import CorpusSample
from jspec.data.shard import Shard, supervised_ids
from jspec.storage.migrations.corpora import ListDigest

_CHUNK = 4096  # Samples handled at once.


class SampleTable(Sequence[CorpusSample]):
    """It reads as a list does. `picks` are the samples' numbers, counted through all shards, and may repeat."""

    def __init__(self, shards: Sequence[Shard], picks: np.ndarray | None = None):
        self.shards, self._starts = shards, np.cumsum([0, *map(len, shards)])
        self.picks = np.arange(self._starts[-1]) if picks is None else picks

    @classmethod
    def of(cls, samples: Iterable[CorpusSample]) -> "SampleTable":
        return samples if isinstance(samples, SampleTable) else cls([Shard.of(list(samples))])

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

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return list(self.take(place))
        pick = self.picks[place]
        number = np.searchsorted(self._starts, pick, "right") - 1
        return self.shards[number][pick - self._starts[number]]

    def __iter__(self) -> Iterator[CorpusSample]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: Iterable[CorpusSample]) -> list[CorpusSample]:
        return [*self, *other]

    def __radd__(self, other: Iterable[CorpusSample]) -> list[CorpusSample]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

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

    def supervised_between(self, low: int = 0, high: int | None = None) -> np.ndarray:
        """For each sample, how many of its tokens from `low` up to `high` are supervised."""
        places, starts, ends = self.spans
        return np.bincount(places, np.clip(ends, low, high) - np.clip(starts, low, high), len(self)).astype(np.int64)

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
        digests, found = self.column("digest"), ListDigest()
        for start in range(0, len(self), _CHUNK):
            found.extend(digests[start : start + _CHUNK].to_pylist())
        return found.digest()
