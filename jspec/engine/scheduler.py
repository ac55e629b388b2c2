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
    """One step's work."""

    kept_rows: list[int]  # If the batch changes size, these rows move to its front.
    chunks: list[Chunk]
    rows: list[Request | None]  # Who decodes in each row of the batch.
    has_room_for_more: bool  # Prompts are waiting, and a row is free.


class Scheduler:
    """A request waits, has its prompt read a chunk at a time, and then holds a row until it is done."""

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

    def schedule(self) -> Plan:
        kept_rows = [row for row, request in enumerate(self.rows) if request]
        wanted = min(self._batch_sizes[-1], self.running + bool(self._reading) + len(self.waiting))
        size = next(size for size in self._batch_sizes if size >= wanted)
        if size != len(self.rows):
            self.rows = [self.rows[row] for row in kept_rows] + [None] * (size - len(kept_rows))
        # One chunk for each free row: an empty batch fills at once, and a full one hardly waits.
        chunks = [self._next_chunk() for _ in range(self.rows.count(None)) if self._reading or self.waiting]
        return Plan(kept_rows, chunks, list(self.rows), None in self.rows and bool(self._reading or self.waiting))

    def _next_chunk(self) -> Chunk:
        is_first, request = self._reading is None, self._reading or self.waiting.popleft()
        # A drafter is shown the token after those that were read, so the prefix's last is not shared.
        shared = len(self._prefix[:-1]) if request.prompt_ids[: len(self._prefix)] == self._prefix else 0
        if is_first:
            self._chunks_left = -(-(len(request.prompt_ids) + len(request.token_ids) - shared) // self._chunk_size)
        self._chunks_left -= 1
        self._reading, row = (request, None) if self._chunks_left else (None, self.rows.index(None))
        if row is not None:
            self.rows[row] = request
        return Chunk(request, is_first, row, shared)

    def remove(self, request: Request) -> None:
        self.rows = [None if held is request else held for held in self.rows]
        self._reading = None if self._reading is request else self._reading

    def restart_all(self) -> None:
        """Put every request that has begun back at the front of the queue, and shrink the batch to one row."""
        begun = [request for request in (*self.rows, self._reading) if request]
        self.waiting.extendleft(reversed(begun))
        self.rows, self._reading = [None], None
