"""Replies from the target itself, in an engine that starts only when the first is needed."""

import functools

import jax
import numpy as np

from jspec.common.console import say
from jspec.core.protocols import Taps
from jspec.data.turn import Reply, Turn
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.features import engine_with_features
from jspec.engine.requests import Request
from jspec.models.checkpoint import loaded
from jspec.models.tokenizer import assistant


class LocalReplier:
    """With `taps`, each reply brings the target's features."""

    def __init__(
        self,
        decoder: Decoder,
        batch_size: int | None,
        chunk: int | None,
        max_length: int,
        cache_tokens: int | None = None,
        taps: Taps = (),
    ):
        on_cpu = jax.default_backend() == "cpu"
        self.capacity = (32 if on_cpu else 64) if batch_size is None else batch_size
        if chunk is None and on_cpu:
            chunk = 32  # Most prompts are short.
        self._config = EngineConfig(
            batch_size=self.capacity, max_length=max_length, prefill_chunk=chunk, cache_tokens=cache_tokens
        )
        self._decoder, self._taps = decoder, taps
        self._asked: list[Turn] = []
        self._running: dict[Turn, Request] = {}
        self._features: dict[Request, np.ndarray] = {}

    @functools.cached_property
    def _engine(self) -> Engine:
        say("The target writes replies. The first are slow, while it compiles.")
        return engine_with_features(loaded(self._decoder), self._config, self._taps, self._features.__setitem__)

    def submit(self, turn: Turn) -> None:
        self._asked.append(turn)

    def finished(self) -> list[tuple[Turn, Reply]]:
        for one in self._asked:
            self._running[one] = self._engine.submit(one.ids, one.settings, id=one.id, turn=one.number)
        self._asked.clear()
        self._engine.step()
        done = [(turn, self._running.pop(turn)) for turn, request in list(self._running.items()) if request.done]
        return [(turn, _reply(request, self._features.pop(request, None))) for turn, request in done]


def _reply(request: Request, features: np.ndarray | None = None) -> Reply:
    tokenizer, ids = request.tokenizer, request.token_ids
    message = tokenizer.reply_in(request.prompt_ids, ids, request.text) if tokenizer else assistant("")
    return Reply(ids, message, request.finish_reason == "length", request.error, features=features)
