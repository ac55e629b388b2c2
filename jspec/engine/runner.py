"""Keep the device's rows in step with the scheduler's. `Runner.advance` is the place to start reading."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import jax

from jspec.common.errors import require
from jspec.core.sequences import Sequences
from jspec.core.tree import TreeShape
from jspec.decode import Decoder, State
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.inbox import Inbox, Pending
from jspec.engine.policy import Policy
from jspec.engine.requests import Request
from jspec.engine.scheduler import Scheduler
from jspec.engine.stats import EngineStats

OnFinish = Callable[[Request, State, int], None]


class Runner:
    """The inside of an `Engine`, for one thread at a time. Call `mend` first, in case the last call was cut short."""

    def __init__(
        self, decoder: Decoder, config: EngineConfig, policy: Policy, max_length: int, on_finish: OnFinish | None,
        shared_prefix: Sequence[int],
    ):  # fmt: skip
        self.decoder, self.config, self.policy = decoder, config, policy
        self.max_length, self._on_finish = max_length, on_finish
        self.stats = EngineStats()
        self.scheduler = Scheduler(config.compiled_sizes, min(config.chunk, max_length), shared_prefix)
        self.inbox = Inbox(self.stats)
        self.warm = False  # Whether the round has been compiled.
        self._latest_shapes: deque[TreeShape] = deque(maxlen=2)
        self._in_doubt = False  # Whether the device's rows may differ from the scheduler's.
        self._batch: Batch | None = None

    def advance(self) -> None:
        """Admit what fits, queue a few rounds, and hand out the tokens that are ready."""
        self._retire_finished()
        if self.scheduler.busy:
            self._queue_prefill()
            self._queue_rounds()
        # With overlap, the newest work stays on the device while the host handles what came before it.
        self.read_results(leave=int(self.config.overlap and self.scheduler.busy))

    def _queue_prefill(self) -> None:
        batch = self.allocated()
        with self._changing_rows():
            plan = self.scheduler.schedule()
            batch.fit(plan.kept_rows, plan.batch_size)
            for chunk in plan.chunks:
                if chunk.is_first:
                    self._begin(batch, chunk.request, chunk.shared)
                queued_at = time.perf_counter()
                self.inbox.pending.append(Pending(batch.prefill(), [chunk.request], None, queued_at))
                if chunk.row is not None:
                    batch.insert(chunk.row)

    def _begin(self, batch: Batch, request: Request, shared: int) -> None:
        request.mark("started")
        left = replace(request.settings, max_new_tokens=request.limit - len(request.token_ids))
        text = Sequences.of(request.prompt_ids + request.token_ids, left, self.max_length, *request.key)
        if shared:
            batch.begin_after_prefix(text, shared)
        else:
            batch.begin(text, request.key)

    def _queue_rounds(self) -> None:
        if not self.scheduler.running:
            return
        shape = self.policy.choose(self.scheduler.running)
        require(shape in self.policy.shapes, "The policy chose a tree that is not among its shapes.")
        # A tree that has just been chosen may only be on trial, and a short trial loses little.
        on_trial = any(latest != shape for latest in self._latest_shapes)
        self._latest_shapes.append(shape)
        rounds = 1 if self.scheduler.has_room_for_more or on_trial else self.config.rounds_per_call
        rows, queued_at = list(self.scheduler.rows), time.perf_counter()
        with self._changing_rows():
            log = self.allocated().run([bool(request) for request in rows], rounds, shape)
            self.inbox.pending.append(Pending(log, rows, shape, queued_at))

    def read_results(self, leave: int = 0) -> None:
        self._retire_finished()
        while len(self.inbox.pending) > leave:
            try:
                jax.block_until_ready(self.inbox.pending[0].result)
            except Exception:  # The device's work has failed. After Ctrl-C, it just goes on.
                self._in_doubt = True
                raise
            self.inbox.read(self.policy)
            self._retire_finished()

    def _retire_finished(self) -> None:
        while found := self.scheduler.finished_row():
            row, request = found
            self._retire(request)
            if self._on_finish:
                self._on_finish(request, self.allocated().state, row)

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        self.stats.add(request)

    @contextlib.contextmanager
    def _changing_rows(self) -> Iterator[None]:
        """A program uses up the state that it is given, so a block that is cut short cannot be resumed or undone."""
        self._in_doubt = True
        yield
        self._in_doubt = False

    def mend(self) -> None:
        if self._in_doubt:
            self.start_afresh()
        elif self.inbox.half_read:
            self.inbox.read(self.policy)

    def start_afresh(self) -> None:
        """Keep only the tokens that requests have been handed. They will be prefilled again."""
        with self._changing_rows():
            self.inbox.pending.clear()
            self.scheduler.restart_all()
            if self._batch is not None:
                self._batch.free()
            self._batch = None

    def allocated(self) -> Batch:
        if self._batch is None:
            self._batch = Batch(self.decoder, self.max_length, self.config, self.policy.shapes)
        return self._batch

    def cancel(self, request: Request) -> None:
        if not request.done:
            request.finish("cancelled")
            self.inbox.updated.pop(request, None)
            if request not in self.scheduler.rows:
                self._retire(request)
        self._retire_finished()

    def flush(self) -> None:
        self.read_results()
        with self._changing_rows():
            self.scheduler.restart_all()
            if self._batch is not None:
                self._batch.fit([], 1)

    def use(self, decoder: Decoder, version: int) -> None:
        self.flush()
        with self._changing_rows():
            self.decoder, self.inbox.version = decoder, version
            if self._batch is not None:
                self._batch.use(decoder)

    def advance_while_cold(self) -> None:
        """Read a prompt first, so that its first token need not wait for the round to compile."""
        self.read_results()
        if not self.scheduler.running:
            self._queue_prefill()
            self.read_results()
            return
        with self.compiling() as batch:
            batch.warm_up_rounds([bool(request) for request in self.scheduler.rows])

    @contextlib.contextmanager
    def compiling(self) -> Iterator[Batch]:
        started, batch = time.perf_counter(), self.allocated()
        with self._changing_rows():
            yield batch
        self.stats.compile_seconds += time.perf_counter() - started
        self.warm = True
