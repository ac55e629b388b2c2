"""Replies from the target itself, in an engine that starts only when the first is needed."""

import functools
from collections.abc import Hashable

import jax

from jspec.build import plain
from jspec.common.console import say
from jspec.common.errors import require
from jspec.core.protocols import Taps
from jspec.core.tree import PLAIN
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.features import feature_engine
from jspec.engine.requests import Request
from jspec.evaluation.recordings import with_layers
from jspec.models.tokenizer import Message, assistant
from jspec.training.writing.questions import Answer, Question


class LocalAnswerer:
    """With `taps`, each answer comes with the target's features there."""

    def __init__(self, decoder: Decoder, batch_size: int | None, max_length: int, taps: Taps):
        require(not taps or decoder.shape == PLAIN, "feature_folder works only with the drafter 'none'.")
        on_cpu = jax.default_backend() == "cpu"
        self.capacity = (32 if on_cpu else 64) if batch_size is None else batch_size
        # Most prompts are short.
        self._config = EngineConfig(
            batch_size=self.capacity, max_length=max_length, prefill_chunk=32 if on_cpu else None
        )
        self._decoder, self._taps, self._running = decoder, taps, list[Request]()

    @functools.cached_property
    def _engine(self) -> Engine:
        with_layers(self._decoder.target)
        say("The target writes replies. The first are slow, while it compiles.")
        if self._decoder.shape == PLAIN:
            return feature_engine(plain(self._decoder), self._config, self._taps)
        return Engine(self._decoder, self._config)

    def submit(self, question: Question) -> Hashable:
        self._running.append(
            self._engine.submit(question.ids, question.settings, id=question.index, turn=question.turn)
        )
        return self._running[-1]

    def finished(self) -> list[tuple[Hashable, Answer]]:
        self._engine.step()
        done = [request for request in self._running if request.done]
        self._running = [request for request in self._running if not request.done]
        return [
            (one, Answer(one.token_ids, _message(one), one.finish_reason == "length", one.features, one.error))
            for one in done
        ]


def _message(request: Request) -> Message:
    if request.turn < 0 or request.tokenizer is None:  # Turn -1 is a user's, which the target wrote.
        return assistant(request.text)
    return assistant(request.tokenizer.answer_in(request.token_ids, request.text))
