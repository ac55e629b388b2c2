"""Running totals of an engine's work."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jspec.engine.policy import Call
from jspec.engine.requests import Request, RequestStats

RECENT = 4096  # Requests and calls that are remembered one by one, so that memory stays level.


@dataclass
class EngineStats:
    finished: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0
    round_tokens: int = 0
    rounds: int = 0
    prefill_passes: int = 0
    read_tokens: int = 0  # By prefill, which reads a request again when it is resumed.
    shared_tokens: int = 0  # Those that prefill did not have to read.
    prefix_hits: int = 0
    set_backs: int = 0
    pages: int = 0
    pages_in_use: int = 0  # By requests.
    pages_cached: int = 0  # Held only by snapshots, which give them up when requests need them.
    peak_pages: int = 0  # In use.
    requests: deque[RequestStats] = field(default_factory=lambda: deque(maxlen=RECENT), repr=False)
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=RECENT), repr=False)

    def add(self, request: Request) -> None:
        self.finished += 1
        if request.finish_reason in ("stop", "length"):
            self.round_tokens += sum(request.rounds)
            self.rounds += len(request.rounds)
            self.requests.append(request.stats())

    @property
    def acceptance_length(self) -> float | None:
        return self.round_tokens / self.rounds if self.rounds else None

    @property
    def seconds_per_round(self) -> float | None:
        """For the whole batch, over recent calls."""
        rounds = sum(call.rounds for call in self.calls)
        return sum(call.seconds for call in self.calls) / rounds if rounds else None

    def latency(self) -> dict[str, Any]:
        """The median and 95th percentile of each delay, over recent requests."""
        summary = {}
        for name in ("queue_seconds", "first_token_seconds", "seconds_per_token"):
            values = [value for request in self.requests if (value := getattr(request, name)) is not None]
            summary[name] = {"median": np.median(values), "p95": np.percentile(values, 95)} if values else None
        return summary
