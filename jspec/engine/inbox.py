"""Read the device's results, and hand their tokens to the requests."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax

from jspec.common.pytrees import take_rows
from jspec.core.sequences import Emitted
from jspec.core.tree import TreeShape
from jspec.decode import Round
from jspec.engine.policy import Call, Policy
from jspec.engine.requests import Request
from jspec.engine.stats import EngineStats
from jspec.engine.traces import trace_entry


@dataclass(frozen=True)
class Pending:
    """Work that the device has been given and the host has not read yet."""

    result: Emitted | Round
    rows: list[Request | None]
    shape: TreeShape | None  # None for a prefill chunk.
    queued_at: float


class Inbox:
    def __init__(self, stats: EngineStats):
        self.pending: deque[Pending] = deque()
        self._stats = stats
        self._made_at = self._last_result_at = time.perf_counter()

    def read(self, policy: Policy, leave: int) -> Iterator[Request]:
        """Wait for all but the last `leave` results, and yield a request each time that it gains tokens."""
        while len(self.pending) > leave:
            work = self.pending.popleft()
            result = jax.device_get(work.result)
            self._record_time(work, result, policy)
            passes: Sequence[Emitted | Round] = [result] if isinstance(result, Emitted) else _rounds_in(result)
            for one, (row, request) in itertools.product(passes, enumerate(work.rows)):
                emitted = one if isinstance(one, Emitted) else one.emitted
                if request is None or request.done or not (count := emitted.count[row]):
                    continue
                request.extend(emitted.tokens[row, :count].tolist(), emitted.logprobs[row, :count].tolist())
                if isinstance(one, Round) and one.experts is not None and request.rounds:
                    request.experts.append(round(float(one.experts[row]), 3))
                if request.trace is not None and isinstance(one, Round):
                    request.trace.append(trace_entry(take_rows(one, row), request.rounds[-1]))
                yield request

    def _record_time(self, work: Pending, result: Emitted | Round, policy: Policy) -> None:
        now = time.perf_counter()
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
