"""Decide what the device does next: which prompts it reads, and which requests take which rows and pages."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.engine.layout import Layout
from jspec.engine.pool import DUMMY, Table
from jspec.engine.requests import Request
from jspec.engine.shard import Shard, Snapshot, Tables, agree
from jspec.engine.stats import EngineStats
from pallas_kernels.common import round_up


@dataclass(eq=False)
class Lease:
    """An admitted request, and its pages."""

    request: Request
    shard: Shard
    tables: Tables
    text: list[int]  # What prefill reads.
    read: int  # How much of that has been read, or came from a snapshot.
    latest_branch: int  # Where it began, or was last cut for a snapshot.
    piece: int = 0  # What the next pass reads.
    at_branch: bool = False  # Whether another text parts from this one after that piece.


@dataclass(frozen=True)
class Admission:
    """What the device must do before a request's lane is read."""

    request: Request
    lane: int
    hit: Snapshot | None
    copies: list[tuple[Table, Table]]  # For each pool, the pages to copy from and to.


class Scheduler:
    """A request waits, has its prompt read in a lane, and then holds a row until it is done or set back.

    It enters each of these places before it leaves the last, so that `restart_all` finds it wherever Ctrl-C strikes.
    Nothing deadlocks: any request fits an empty pool, and the one admitted first is never set back for another.
    """

    def __init__(self, layout: Layout, stats: EngineStats, shared_prefix: Sequence[int] = ()):
        self.layout, self._stats, self._shared_prefix = layout, stats, list(shared_prefix)
        self._least_gain = max(layout.chunk // 4, 1)  # Tokens that a snapshot must save, since a cut can cost a pass.
        self.waiting: deque[Request] = deque()
        self.leases: dict[Request, Lease] = {}  # In the order of admission.
        self.restart_all()

    def restart_all(self) -> None:
        """Put every request that has begun back at the front of the queue, and forget every page."""
        layout = self.layout
        self.waiting = deque(dict.fromkeys(request for request in (*self.leases, *self.waiting) if not request.done))
        self.leases = {}
        self.shards = [Shard(layout) for _ in range(layout.shards)]
        self.lanes: list[Lease | None] = [None] * (layout.shards * layout.lanes)
        self.rows: list[Lease | None] = [None] * (layout.shards * layout.sizes[0])
        self._short_of_pages = False
        self._count_pages()

    @property
    def running(self) -> int:
        return len(self.rows) - self.rows.count(None)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.leases)

    @property
    def has_prompts_to_read(self) -> bool:
        return any(self.lanes) or (bool(self._admissible) and self.running < self.layout.batch_size)

    @property
    def _admissible(self) -> int:
        return 0 if self._short_of_pages else len(self.waiting)

    def check_fits(self, name: str, prompt: int, reply: int) -> None:
        layout = self.layout
        for size in layout.pools:
            require(
                min(layout.pages_for(prompt + reply), size.most) <= size.pages,
                f"{name} has {prompt:,} tokens and may gain {reply:,}, but the cache holds "
                f"{size.pages * layout.page - layout.scratch:,}. Raise cache_tokens, or lower max_new_tokens.",
            )

    def admit(self) -> Admission | None:
        """Give a lane to the first request that can have one. Only one that waits for a snapshot is overtaken."""
        layout = self.layout
        open_shards = [
            shard for shard in self.shards
            if self._free_place(self.lanes, shard) is not None and len(self._leases_of(shard)) < layout.sizes[-1]
        ]  # fmt: skip
        for request in itertools.islice(self.waiting, layout.batch_size - len(self.leases) if open_shards else 0):
            text = _text_of(request)
            if any(reader and self._will_share(reader, text) for reader in self.lanes):
                continue
            choices = [(shard, shard.hits(text)) for shard in open_shards]
            choices = [(shard, hits) for shard, hits in choices if self._has_room(shard, request, hits)]
            self._short_of_pages = not choices
            return self._admit(request, text, *min(choices, key=self._burden)) if choices else None
        return None

    def _burden(self, choice: tuple[Shard, list[Snapshot]]) -> int:
        """A shard is worth one more neighbour for each pass that its snapshot saves."""
        shard, hits = choice
        return len(self._leases_of(shard)) - (-(-hits[-1].length // self.layout.chunk) if hits else 0)

    def _will_share(self, reader: Lease, text: list[int]) -> bool:
        """Whether `reader` will leave a snapshot that saves more of `text` than any there is."""
        if not self.layout.snapshots or not agree(reader.text, text, self._first_cut(reader) + 1):
            return False
        had = max((hit.length for hit in reader.shard.hits(text)), default=0)
        return agree(reader.text, text, round_up(had + 1, self.layout.grain) + 1)

    def _has_room(self, shard: Shard, request: Request, hits: list[Snapshot]) -> bool:
        """Whether it and all who are there can read their texts, and then grow by a page."""
        shared = shard.shared_tables(hits[-1] if hits else None)
        holders = [(request, shared), *((lease.request, lease.tables) for lease in self._leases_of(shard))]
        for index, pool in enumerate(shard.pools):
            held = shared[index][shared[index] != DUMMY]
            needed = pool.in_use + np.count_nonzero(pool.requests[held] == 0)
            for holder, tables in holders:
                wanted = min(self.layout.pages_for(_length_after(holder, self.layout.page)), pool.size.most)
                needed += max(wanted - int(np.count_nonzero(tables[index])), 0)
            if needed > pool.size.pages:
                return False
        return True

    def _admit(self, request: Request, text: list[int], shard: Shard, hits: list[Snapshot]) -> Admission:
        tables, copies = shard.open(hits)
        read, lane = hits[-1].length if hits else 0, self._free_place(self.lanes, shard)
        assert lane is not None
        self.leases[request] = self.lanes[lane] = Lease(request, shard, tables, text, read, read)
        self.waiting.remove(request)
        self._stats.prefix_hits += bool(hits)
        self._stats.shared_tokens += read
        return Admission(request, lane, hits[-1] if hits else None, copies)

    def reserve_pass(self) -> Shard | None:
        """Choose each lane's next piece, and give it pages. Returns a shard that has too few."""
        left = dict.fromkeys(self.shards, self.layout.chunk)
        for lease in self.leases.values():
            if lease in self.lanes:
                room, unread = left[lease.shard], len(lease.text) - lease.read
                end = lease.read + (unread if unread <= room else room - room % self.layout.grain)
                branch = min(self._branches(lease, end), default=None)
                lease.piece, lease.at_branch = (branch or end) - lease.read, branch is not None
                left[lease.shard] -= lease.piece
                # A draft model also reads the token after the piece.
                if not lease.shard.cover(lease.tables, lease.read, lease.read + lease.piece + 1):
                    return lease.shard
        self._count_pages()
        return None

    def _first_cut(self, reader: Lease) -> int:
        return round_up(max(reader.read + 1, reader.latest_branch + self._least_gain), self.layout.grain)

    def _branches(self, reader: Lease, end: int) -> Iterator[int]:
        """Up to `end`, each last place from which another text could begin."""
        first, grain, text = self._first_cut(reader), self.layout.grain, reader.text
        if not self.layout.snapshots or first > end:
            return
        for other in self._texts_beside(reader):
            if agree(text, other, first + 1) and not agree(text, other, end - end % grain + grain + 1):
                pairs = zip(text[first:], other[first:], strict=False)
                last = first - 1 + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
                yield last - last % grain

    def _texts_beside(self, reader: Lease) -> Iterator[list[int]]:
        yield self._shared_prefix
        yield from map(_text_of, itertools.islice(self.waiting, 2 * self.layout.batch_size))
        yield from (lease.text for lease in self.leases.values() if lease is not reader)
        yield from (snapshot.tokens for snapshot in reader.shard.snapshots)

    def finish_piece(self, lease: Lease) -> bool:
        """Note that a pass has read it. Returns whether to take a snapshot: at a branch, or before the last piece."""
        lease.read += lease.piece
        self._stats.read_tokens += lease.piece
        before_last = 0 < len(lease.text) - lease.read <= self.layout.chunk
        gains = lease.read - lease.latest_branch >= self._least_gain
        return bool(self.layout.snapshots) and gains and (lease.at_branch or before_last)

    def keep_snapshot(self, lease: Lease, row: Any) -> None:
        lease.shard.keep(lease.text[: lease.read + 1], lease.tables, row)
        if lease.at_branch:
            lease.latest_branch = lease.read

    def can_share_reply(self, request: Request) -> bool:
        """Whether a finished request's row is as prefill would leave it. The device runs past a stop string."""
        ended = request.finish_reason != "cancelled" and (
            len(request.token_ids) == request.limit or request.token_ids[-1] in (request.settings.end_tokens or ())
        )
        return ended and self.layout.chunk_invariant and self.layout.snapshots > 0

    def seat(self, lease: Lease) -> int:
        """Move a request from its lane to a row, after `resize`."""
        row = self._free_place(self.rows, lease.shard)
        assert row is not None
        self.rows[row], self.lanes[self.lanes.index(lease)] = lease, None
        return row

    def resize(self) -> list[int] | None:
        """Go one size toward the smallest that has room, so that few programs are needed. Returns each new row's old
        one, or None if the size is right.
        """
        sizes, shards = self.layout.sizes, self.layout.shards
        coming = -(-(len(self.leases) + self._admissible) // shards)
        wanted = max(min(coming, sizes[-1]), *(len(self._leases_of(shard)) for shard in self.shards))
        now, best = sizes.index(old := len(self.rows) // shards), next(size for size in sizes if size >= wanted)
        if best == old:
            return None
        size, order = sizes[now + (1 if best > old else -1)], []
        for start in range(0, len(self.rows), old):
            kept = [row for row in range(start, start + old) if self.rows[row]]
            order += kept + [None] * (size - len(kept))
        self.rows = [None if row is None else self.rows[row] for row in order]
        return [row or 0 for row in order]

    def reserve_rounds(self, tokens: int) -> Shard | None:
        """Give each row pages for this many more `tokens` than the host has seen. Returns a shard that has too few."""
        for lease in filter(None, self.rows):
            final, end = _length_after(lease.request, 0) - 1, _length_after(lease.request, tokens) + self.layout.scratch
            if not lease.shard.cover(lease.tables, final, end):
                return lease.shard
        self._count_pages()
        return None

    def tables(self, places: list[Lease | None]) -> Tables:
        """For each pool, the page tables of `rows` or `lanes`."""
        tables = np.full((len(self.layout.pools), len(places), self.layout.table), DUMMY, np.int32)
        for place, lease in enumerate(places):
            if lease:
                tables[:, place] = lease.tables
        return list(tables)

    def youngest(self, shard: Shard) -> Lease:
        return self._leases_of(shard)[-1]

    def set_back(self, lease: Lease) -> None:
        self.waiting.appendleft(lease.request)
        self._release(lease)
        self._short_of_pages = True
        self._stats.set_backs += 1

    def finished_row(self) -> tuple[int, Lease] | None:
        """A row that is still held by a request that is done."""
        return next(((row, lease) for row, lease in enumerate(self.rows) if lease and lease.request.done), None)

    def remove(self, request: Request) -> None:
        if request in self.leases:
            self._release(self.leases[request])
        elif request in self.waiting:
            self.waiting.remove(request)
        self._short_of_pages = False

    def _release(self, lease: Lease) -> None:
        places = self.rows if lease in self.rows else self.lanes
        places[places.index(lease)] = None
        del self.leases[lease.request]
        lease.shard.close(lease.tables)
        self._count_pages()

    def _leases_of(self, shard: Shard) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.shard is shard]

    def _free_place(self, places: list[Lease | None], shard: Shard) -> int | None:
        each = len(places) // len(self.shards)
        start = self.shards.index(shard) * each
        return next((place for place in range(start, start + each) if places[place] is None), None)

    def _count_pages(self) -> None:
        stats, pools = self._stats, [pool for shard in self.shards for pool in shard.pools]
        stats.pages, stats.pages_in_use = sum(pool.size.pages for pool in pools), sum(pool.in_use for pool in pools)
        stats.pages_cached = stats.pages - stats.pages_in_use - sum(len(pool.free) for pool in pools)
        stats.peak_pages = max(stats.peak_pages, stats.pages_in_use)


def _text_of(request: Request) -> list[int]:
    """A request that is resumed leaves its newest token unread, as the root of its next tree."""
    return request.prompt_ids + request.token_ids[:-1] if request.token_ids else request.prompt_ids


def _length_after(request: Request, tokens: int) -> int:
    return len(request.prompt_ids) + min(len(request.token_ids) + tokens, request.limit)
