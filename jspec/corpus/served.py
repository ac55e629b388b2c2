"""Replies from a server, which is contacted only when the first is needed."""

from jspec.common.console import say, warn
from jspec.data.turn import Reply, Turn
from jspec.models.target import Target
from jspec.servers.client import Endpoint
from jspec.servers.connect import connect
from jspec.servers.pool import Pool


class ServerReplier:
    def __init__(self, endpoint: Endpoint, target: Target, max_length: int):
        self._endpoint, self._target, self._max_length = endpoint, target, max_length
        self.capacity = endpoint.concurrency
        self._pool: Pool | None = None

    def submit(self, turn: Turn) -> None:
        self._pool = self._pool or self._connect()
        self._pool.submit(turn)

    def finished(self) -> list[tuple[Turn, Reply]]:
        return self._pool.finished() if self._pool else []

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _connect(self) -> Pool:
        target = self._target
        server = connect(self._endpoint, target.origin, target.hidden_size, target.vocab_size)
        say(f"The server writes replies ({server.kind}).")
        if (server.context_length or self._max_length) < self._max_length:
            warn(
                f"The server's context is {server.context_length} tokens, and max_length is {self._max_length}. "
                "Rows that need more are left for a later run, with a larger context."
            )
        return Pool(server)
