"""Keep several of a server's replies in flight."""

import queue
from collections.abc import Mapping
from multiprocessing.pool import ThreadPool
from typing import Any

from jspec.data.turn import Reply, Turn
from jspec.servers.server import Server


class Pool:
    """`fields` are added to each request."""

    def __init__(self, server: Server, fields: Mapping[str, Any] | None = None):
        self._server, self._fields = server, fields
        self.capacity = 1 if server.is_serial else server.client.endpoint.concurrency
        self._threads = ThreadPool(self.capacity)  # Unlike an executor, it lets Ctrl-C leave a stalled request behind.
        self._done: queue.SimpleQueue[tuple[Turn, Reply] | BaseException] = queue.SimpleQueue()

    def submit(self, turn: Turn) -> None:
        self._threads.apply_async(self._work, [turn], callback=self._done.put, error_callback=self._done.put)

    def _work(self, turn: Turn) -> tuple[Turn, Reply]:
        return turn, self._server.reply(turn, self._fields)

    def finished(self) -> list[tuple[Turn, Reply]]:
        """Wait for a reply. This raises the error of a server that is down."""
        if isinstance(result := self._done.get(), BaseException):
            raise result
        return [result]

    def close(self) -> None:
        self._server.client.closed.set()
        self._threads.terminate()
