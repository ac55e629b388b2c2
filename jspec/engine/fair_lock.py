"""Let threads take turns at an engine."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_HANDOVER_SECONDS = 0.0005  # Long enough for a waiting thread to wake and take the lock.


class FairLock:
    """A re-entrant lock that gives way. Under a plain one, a thread that steps in a loop keeps all others out."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()

    def run(self, work: Callable[[], T]) -> T:
        """This is no context manager, since Ctrl-C inside a Python `__enter__` would leave the lock held."""
        thread = threading.get_ident()
        if self._waiting - {thread}:
            time.sleep(_HANDOVER_SECONDS)
        self._waiting.add(thread)
        try:
            with self._lock:
                self._waiting.discard(thread)
                return work()
        finally:
            self._waiting.discard(thread)
