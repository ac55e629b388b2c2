"""Keep the device's rows in step with the scheduler's. `Runner.advance` is the place to start reading."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jspec.cache.paging import with_tables
from jspec.common.errors import require
from jspec.core.sequences import Sequences
from jspec.core.tree import TreeShape
from jspec.decode import Decoder, State
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.inbox import Inbox, Pending
from jspec.engine.layout import Layout
from jspec.engine.policy import Policy
from jspec.engine.requests import Request
from jspec.engine.scheduler import Admission, Lease, Scheduler
from jspec.engine.shard import Shard
from jspec.engine.stats import EngineStats

OnFinish = Callable[[Request, State, int], None]


class Runner:
    """The inside of an `Engine`, for one thread at a time. Call `mend` first, in case the last call was cut short."""

    def __init__(
        self, decoder: Decoder, config: EngineConfig, policy: Policy, layout: Layout, on_finish: OnFinish | None,
        shared_prefix: Sequence[int],
    ):  # fmt: skip
        self.decoder, self.config, self.policy = decoder, config, policy
        self._layout, self._on_finish = layout, on_finish
        self.stats = EngineStats()
        self.scheduler = Scheduler(layout, self.stats, shared_prefix)
        self.inbox = Inbox(self.stats)
        self.warm = False  # Whether the round has been compiled.
        self._latest_shapes: deque[TreeShape] = deque(maxlen=2)
        self._in_doubt = False  # Whether the device's rows may differ from the scheduler's.
        self._batch: Batch | None = None
        # A request that is set back keeps its row's state, and prefill only fills its pages again.
        self._saved_rows: dict[Request, State] = {}

    def advance(self) -> None:
        """Admit what fits, queue a few rounds, and hand out the tokens that are ready."""
        self._retire_finished()
        if self.scheduler.busy:
            self._queue_prefill()
            self._queue_rounds()
        # With overlap, the newest work stays on the device while the host handles what came before it.
        self.read_results(leave=int(self.config.overlap and self.scheduler.busy))

    def _queue_prefill(self) -> None:
        """One pass for each free row: an empty batch fills at once, and a full one hardly waits."""
        scheduler = self.scheduler
        for _ in range(self._layout.batch_size - scheduler.running):
            with self._changing_rows() as batch:
                while admission := scheduler.admit():
                    self._begin(batch, admission)
                while order := scheduler.resize():
                    batch.resize(order)
            self._reserve(scheduler.reserve_pass)
            if not any(scheduler.lanes):
                return
            with self._changing_rows() as batch:
                self._queue_pass(batch)

    def _begin(self, batch: Batch, admission: Admission) -> None:
        request, lane, hit = admission.request, admission.lane, admission.hit
        request.mark("started")
        if hit:
            batch.copy_pages(lane, admission.copies)
        text = Sequences.of(
            request.prompt_ids, request.settings, self._layout.max_length, *request.key, request.token_ids
        )
        start = hit.row if hit else batch.blank_row(request.key)
        batch.begin(lane, start, text, self.inbox.verifier_states.get(request))

    def _queue_pass(self, batch: Batch) -> None:
        scheduler, lanes, queued_at = self.scheduler, list(self.scheduler.lanes), time.perf_counter()
        emitted = batch.prefill([lease.piece if lease else 0 for lease in lanes], scheduler.tables(lanes))
        self.inbox.pending.append(Pending(emitted, _requests(lanes), None, queued_at))
        self.stats.prefill_passes += 1
        for lane, lease in enumerate(lanes):
            if lease and scheduler.finish_piece(lease):
                scheduler.keep_snapshot(lease, batch.copy_lane(lane))
            if lease and lease.read == len(lease.text):
                saved = self._saved_rows.pop(lease.request, None)
                batch.put_row(scheduler.seat(lease), saved or batch.copy_lane(lane))

    def _queue_rounds(self) -> None:
        scheduler = self.scheduler
        if not scheduler.running:
            return
        shape = self.policy.choose(scheduler.running)
        require(shape in self.policy.shapes, "The policy chose a tree that is not among its shapes.")
        # A tree that has just been chosen may only be on trial, and a short trial loses little.
        on_trial = any(latest != shape for latest in self._latest_shapes)
        self._latest_shapes.append(shape)
        rounds = 1 if scheduler.has_prompts_to_read or on_trial else self.config.rounds_per_call
        most = rounds * (shape.levels + 1)
        self._reserve(lambda: scheduler.reserve_rounds(most + self.inbox.most_tokens_pending))
        if not scheduler.running:
            return
        rows, queued_at = _requests(scheduler.rows), time.perf_counter()
        with self._changing_rows() as batch:
            log, verifier_state = batch.run(list(map(bool, rows)), scheduler.tables(scheduler.rows), rounds, shape)
            self.inbox.pending.append(Pending(log, rows, shape, queued_at, most, verifier_state))

    def _reserve(self, reserve: Callable[[], Shard | None]) -> None:
        """Try until no shard is short of pages. Work in flight may free some, and must end before a set-back."""
        while True:
            with self._changing_rows() as batch:
                if (short := reserve()) is None:
                    return
                if not self.inbox.pending:
                    self._set_back(batch, self.scheduler.youngest(short))
            self.read_results()

    def _set_back(self, batch: Batch, lease: Lease) -> None:
        if lease in self.scheduler.rows:
            self._saved_rows[lease.request] = self._copy_row(batch, lease)
        self.scheduler.set_back(lease)

    def _copy_row(self, batch: Batch, lease: Lease) -> State:
        return batch.copy_row(self.scheduler.rows.index(lease), self.scheduler.tables(self.scheduler.rows))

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
            row, lease = found
            with self._changing_rows() as batch:
                if self.scheduler.can_share_reply(lease.request):
                    text = lease.request.prompt_ids + lease.request.token_ids
                    lease.shard.keep(text, lease.tables, self._copy_row(batch, lease))
                self._retire(lease.request)
            if self._on_finish:
                self._on_finish(lease.request, batch.state, row)

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        self._saved_rows.pop(request, None)
        self.inbox.verifier_states.pop(request, None)
        self.stats.add(request)

    @contextlib.contextmanager
    def _changing_rows(self) -> Iterator[Batch]:
        """A program uses up the state that it is given, so a block that is cut short cannot be resumed or undone."""
        batch = self.allocated()
        self._in_doubt = True
        yield batch
        self._in_doubt = False

    def mend(self) -> None:
        if self._in_doubt:
            self.start_afresh()
        elif self.inbox.half_read:
            self.inbox.read(self.policy)

    def start_afresh(self) -> None:
        """Free the device's memory. Requests keep their tokens and their verifier's state, and are read again."""
        self._in_doubt = True
        self.inbox.pending.clear()
        self._restart_all()
        if self._batch is not None:
            self._batch.free()
        self._batch, self._in_doubt = None, False

    def _restart_all(self) -> None:
        self._saved_rows.clear()
        self.scheduler.restart_all()

    def allocated(self) -> Batch:
        if self._batch is None:
            self._batch = Batch(self.decoder, self._layout, self.policy.shapes, self.config.rounds_per_call)
        return self._batch

    def cancel(self, request: Request) -> None:
        if not request.done:
            self._in_doubt = True
            request.finish("cancelled")
            self.inbox.updated.pop(request, None)
            if request not in _requests(self.scheduler.rows):
                self._retire(request)
            self._in_doubt = False
        self._retire_finished()

    def flush(self) -> None:
        self.read_results()
        if self._batch is not None:
            with self._changing_rows() as batch:
                self._restart_all()
                batch.clear()

    def use(self, decoder: Decoder, version: int) -> None:
        """Even an empty row may depend on the weights, so all is allocated again, at the next step."""
        self.read_results()
        self.start_afresh()
        self.decoder, self.inbox.version = decoder, version

    def advance_while_cold(self) -> None:
        """Read a prompt first, so that its first token need not wait for the round to compile."""
        self.read_results()
        if not self.scheduler.running:
            self._queue_prefill()
            self.read_results()
            return
        with self.compiling() as batch:
            batch.warm_up_rounds(list(map(bool, self.scheduler.rows)), self.scheduler.tables(self.scheduler.rows))

    def hand_over(self, tokens: int) -> State:
        """Read all the prompts that fit, and give their state away, with pages for this many more `tokens`."""
        while self.scheduler.has_prompts_to_read:
            self._queue_prefill()
        self._reserve(lambda: self.scheduler.reserve_rounds(tokens + 1))
        state, self._batch = self.allocated().state, None
        tables: list[Any] = self.scheduler.tables(self.scheduler.rows)
        self.start_afresh()
        return with_tables(state, *tables)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[Batch]:
        started = time.perf_counter()
        with self._changing_rows() as batch:
            yield batch
        self.stats.compile_seconds += time.perf_counter() - started
        self.warm = True


def _requests(places: list[Lease | None]) -> list[Request | None]:
    return [lease.request if lease else None for lease in places]
