"""Read the device's results, and hand their tokens to the requests."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jspec.common.pytrees import take_rows
from jspec.core.sequences import Emitted
from jspec.core.tree import TreeShape
from jspec.decode import Round
from jspec.engine.policy import Call, Policy
from jspec.engine.requests import Request
from jspec.engine.stats import EngineStats
from jspec.engine.traces import trace_entry


@dataclass
class Pending:
    """Work that the device has been given and the host has not read yet."""

    result: Emitted | Round
    rows: list[Request | None]
    shape: TreeShape | None  # None for a pass of prefill.
    queued_at: float
    most_tokens: int = 0  # That its rounds can give a row.
    verifier_state: Any = None  # The batch's, afterwards.
    before: dict[Request, list[int]] | None = None  # Each request's progress, once the host has begun to read.


class Inbox:
    def __init__(self, stats: EngineStats):
        self.pending: deque[Pending] = deque()
        self.updated: dict[Request, None] = {}  # Requests with new tokens that the engine's caller has not been shown.
        self.version = 0  # Of the weights. They change only while nothing is pending.
        # As of the tokens that each request has, so that it can be resumed whatever becomes of the device's memory.
        self.verifier_states: dict[Request, Any] = {}
        self._stats = stats
        self._made_at = self._last_result_at = time.perf_counter()

    @property
    def half_read(self) -> bool:
        return bool(self.pending) and self.pending[0].before is not None

    @property
    def most_tokens_pending(self) -> int:
        """That a row may have gained on the device. Only one pass of prefill gives it any."""
        return 1 + sum(work.most_tokens for work in self.pending)

    def take_updated(self) -> list[Request]:
        updated, self.updated = list(self.updated), {}
        return updated

    def read(self, policy: Policy) -> None:
        """Hand out the oldest result. If that is cut short, the next call undoes it and hands it out again."""
        work = self.pending[0]
        result, verifier_state = jax.device_get((work.result, work.verifier_state))
        now = time.perf_counter()
        if work.before is None:
            work.before = {request: request.progress() for request in work.rows if request and not request.done}
        else:
            for request, progress in work.before.items():
                request.rewind(progress)
        passes: Sequence[Emitted | Round] = [result] if isinstance(result, Emitted) else _rounds_in(result)
        for one in passes:
            for row, held in enumerate(work.rows):
                if held and not held.done:
                    self._hand_out(one, row, held)
        for row, held in enumerate(work.rows):
            if verifier_state is not None and held and not held.done:
                self.verifier_states[held] = take_rows(verifier_state, slice(row, row + 1))
        self.pending.popleft()
        self._record_time(work, result, now, policy)

    def _hand_out(self, one: Emitted | Round, row: int, request: Request) -> None:
        emitted = one if isinstance(one, Emitted) else one.emitted
        if not (count := emitted.count[row]):
            return
        self.updated[request] = None
        drawn = (emitted.tokens, emitted.logprobs, emitted.sampled_logprobs)
        tokens, logprobs, sampled_logprobs = (values[row, :count].tolist() for values in drawn)
        request.extend(tokens, logprobs, sampled_logprobs, self.version)
        if isinstance(one, Round):
            request.nodes.append(int(one.tree.valid[row].sum()))
        if isinstance(one, Round) and one.experts is not None and request.rounds:
            request.experts.append(round(float(one.experts[row]), 3))
        if request.trace is not None and isinstance(one, Round):
            request.trace.append(trace_entry(take_rows(one, row), request.rounds[-1]))

    def _record_time(self, work: Pending, result: Emitted | Round, now: float, policy: Policy) -> None:
        seconds, self._last_result_at = now - max(work.queued_at, self._last_result_at), now
        if work.shape is None or isinstance(result, Emitted):
            self._stats.prefill_seconds += seconds
            return
        self._stats.decode_seconds += seconds
        counts = result.emitted.count
        if counts.any():
            rounds, row_rounds, tokens = int(counts.any(axis=1).sum()), int((counts > 0).sum()), int(counts.sum())
            call = Call(now - self._made_at, sum(map(bool, work.rows)), work.shape, rounds, row_rounds, tokens, seconds)
            self._stats.calls.append(call)
            policy.record(call)


def _rounds_in(log: Round) -> list[Round]:
    return [take_rows(log, index) for index in range(int(log.emitted.count.any(axis=1).sum()))]
