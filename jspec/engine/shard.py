"""One data shard's pages, and the snapshots by which its requests share a prefix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.engine.layout import Layout
from jspec.engine.pool import DUMMY, Pool, Table

COPIED = 2  # The most pages of each pool that a hit copies.
Tables = list[Table]  # One for each pool.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A row as it was after reading all of `tokens` but the last. Its drafter has been shown that one too."""

    tokens: list[int]
    tables: Tables
    row: Any  # On the device: all of the row's state that is not in pages.

    @property
    def length(self) -> int:
        return len(self.tokens) - 1


def agree(one: Sequence[int], other: Sequence[int], count: int) -> bool:
    """Whether two lists begin with the same `count` tokens. The last is compared first, which settles most cases."""
    return count <= min(len(one), len(other)) and one[count - 1] == other[count - 1] and one[:count] == other[:count]


class Shard:
    """Taking a snapshot copies no page, since its request writes only to later slots. A request that begins from one
    shares the pages that are full, and gets copies of those that it may write to.
    """

    def __init__(self, layout: Layout):
        self._layout = layout
        self.pools = [Pool(size, layout.page) for size in layout.pools]
        self.snapshots: dict[Snapshot, None] = {}  # The least recently used is first.

    def hits(self, tokens: list[int]) -> list[Snapshot]:
        """The snapshots that a text can begin from, shortest first."""
        found = (one for one in self.snapshots if agree(one.tokens, tokens, len(one.tokens)))
        return sorted(found, key=lambda one: one.length)

    def shared_tables(self, hit: Snapshot | None) -> Tables:
        if hit is None:
            return [np.full(self._layout.table, DUMMY, np.int32) for _ in self.pools]
        return [_before(self._copied(hit).start, table) for table in hit.tables]

    def open(self, hits: list[Snapshot]) -> tuple[Tables, list[tuple[Table, Table]]]:
        """Tables for a request that begins from the last of `hits`, and for each pool the pages to copy from and to."""
        tables = self.shared_tables(hits[-1] if hits else None)
        for pool, table in zip(self.pools, tables, strict=True):
            pool.requests[table] += 1
        if not hits:
            return tables, []
        for hit in hits:
            self.snapshots[hit] = self.snapshots.pop(hit)
        # This may evict the hit itself. Its pages are still whole when they are copied, as nothing runs in between.
        covered = self.cover(tables, hit.length, hit.length + 1)
        assert covered, "A request was admitted with no room."
        copied = self._copied(hit)
        return tables, [(old[copied], new[copied].copy()) for old, new in zip(hit.tables, tables, strict=True)]

    def _copied(self, hit: Snapshot) -> slice:
        """A drafter's cache may be a slot behind the target's, or a slot ahead."""
        return slice((hit.length - 1) // self._layout.page, hit.length // self._layout.page + 1)

    def cover(self, tables: Tables, length: int, end: int) -> bool:
        """As `Pool.cover`, evicting snapshots if need be."""
        for pool, table in zip(self.pools, tables, strict=True):
            while not pool.cover(table, length, end):
                if not self.snapshots:
                    return False
                self._evict()
        return True

    def close(self, tables: Tables) -> None:
        for pool, table in zip(self.pools, tables, strict=True):
            pool.requests[table] -= 1

    def keep(self, tokens: list[int], tables: Tables, row: Any) -> None:
        """Add a snapshot, unless these tokens have one."""
        if any(one.tokens == tokens for one in self.snapshots):
            return
        length = len(tokens) - 1
        held = [_before(length // self._layout.page + 1, table) for table in tables]
        for pool, table in zip(self.pools, held, strict=True):
            table[pool.out_of_view(length)] = DUMMY
            pool.snapshots[table] += 1
        self.snapshots[Snapshot(tokens, held, row)] = None
        if len(self.snapshots) > self._layout.snapshots:
            self._evict()

    def _evict(self) -> None:
        oldest = next(iter(self.snapshots))
        del self.snapshots[oldest]
        for pool, table in zip(self.pools, oldest.tables, strict=True):
            pool.snapshots[table] -= 1


def _before(entry: int, table: Table) -> Table:
    return np.where(np.arange(len(table)) < entry, table, DUMMY)
