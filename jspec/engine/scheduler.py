"""Decide what the device does next: which prompts it reads, and which requests take which rows."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from jspec.engine.requests import Request


@dataclass(frozen=True)
class Chunk:
    """One pass over part of a prompt."""

    request: Request
    is_first: bool
    row: int | None  # The row that the request takes afterwards, if this is its last chunk.
    shared: int  # The tokens at the prompt's start that need not be read again.


@dataclass(frozen=True)
class Plan:
    """What the device must do before its rows hold the requests in `Scheduler.rows`."""

    kept_rows: list[int]  # If the batch changes size, these rows move to its front.
    batch_size: int
    chunks: list[Chunk]


class Scheduler:
    """A request waits, has its prompt read a chunk at a time, and then holds a row until it is done.

    It enters each of these places before it leaves the last, so that `restart_all` finds it wherever Ctrl-C strikes.
    """

    def __init__(self, batch_sizes: list[int], chunk_size: int, prefix: Sequence[int] = ()):
        self.waiting: deque[Request] = deque()
        self.rows: list[Request | None] = [None]
        self._batch_sizes, self._chunk_size, self._prefix = batch_sizes, chunk_size, list(prefix)
        self._reading: Request | None = None
        self._chunks_left = 0

    @property
    def running(self) -> int:
        return len(self.rows) - self.rows.count(None)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._reading or self.running)

    @property
    def shares_prefix(self) -> bool:
        return len(self._prefix) > 1

    def schedule(self) -> Plan:
        kept_rows = [row for row, request in enumerate(self.rows) if request]
        wanted = min(self._batch_sizes[-1], self.running + bool(self._reading) + len(self.waiting))
        size = next(size for size in self._batch_sizes if size >= wanted)
        if size != len(self.rows):
            self.rows = [self.rows[row] for row in kept_rows] + [None] * (size - len(kept_rows))
        # One chunk for each free row: an empty batch fills at once, and a full one hardly waits.
        chunks = [self._next_chunk() for _ in range(self.rows.count(None)) if self._reading or self.waiting]
        return Plan(kept_rows, size, chunks)

    @property
    def has_room_for_more(self) -> bool:
        """Whether prompts are waiting, and a row is free."""
        return None in self.rows and bool(self._reading or self.waiting)

    def _next_chunk(self) -> Chunk:
        is_first, request = self._reading is None, self._reading or self.waiting[0]
        # A drafter is shown the token after those that were read, so the prefix's last is not shared.
        shared = len(self._prefix[:-1]) if request.prompt_ids[: len(self._prefix)] == self._prefix else 0
        if is_first:
            self._reading = request
            self.waiting.popleft()
            self._chunks_left = -(-(len(request.prompt_ids) + len(request.token_ids) - shared) // self._chunk_size)
        self._chunks_left -= 1
        row = None if self._chunks_left else self.rows.index(None)
        if row is not None:
            self.rows[row], self._reading = request, None
        return Chunk(request, is_first, row, shared)

    def finished_row(self) -> tuple[int, Request] | None:
        """A row that is still held by a request that is done."""
        return next(((row, request) for row, request in enumerate(self.rows) if request and request.done), None)

    def remove(self, request: Request) -> None:
        if request in self.rows:
            self.rows[self.rows.index(request)] = None
        elif request is self._reading:
            self._reading = None
        elif request in self.waiting:
            self.waiting.remove(request)

    def restart_all(self) -> None:
        """Put every request that has begun back at the front of the queue."""
        queued = (request for request in (*self.rows, self._reading, *self.waiting) if request and not request.done)
        self.waiting = deque(dict.fromkeys(queued))
        self.rows, self._reading = [None], None
