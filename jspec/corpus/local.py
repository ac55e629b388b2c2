"""Replies from the target itself, in an engine that starts only when the first is needed."""

import functools
import itertools
import math
import os
from typing import Any

import jax

from jspec.common.console import say
from jspec.common.memory import device_memory
from jspec.common.sharding import DATA
from jspec.corpus.config import with_all_shapes
from jspec.data.turn import Reply, Turn
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.requests import Request
from jspec.models.checkpoint import loaded
from jspec.models.tokenizer import assistant


class LocalReplier:
    def __init__(self, decoder: Decoder, batch_size: int | None, chunk: int | None, max_length: int):
        on_cpu = jax.default_backend() == "cpu"
        self.capacity = _rows_that_fit(32 if on_cpu else 64, decoder, max_length) if batch_size is None else batch_size
        if chunk is None and on_cpu:
            chunk = 32  # Most prompts are short.
        self._config = EngineConfig(batch_size=self.capacity, max_length=max_length, prefill_chunk=chunk)
        self._decoder = decoder
        self._asked: list[Turn] = []
        self._running: dict[Turn, Request] = {}

    @functools.cached_property
    def _engine(self) -> Engine:
        say("The target writes replies. The first are slow, while it compiles.")
        # What the first batch's prompts share is the template's opening, and perhaps a system prompt or examples.
        columns = zip(*(turn.ids for turn in self._asked), strict=False)
        shared = [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)]
        return Engine(loaded(self._decoder), self._config, shared_prefix=shared)

    def submit(self, turn: Turn) -> None:
        self._asked.append(turn)

    def finished(self) -> list[tuple[Turn, Reply]]:
        for one in self._asked:
            self._running[one] = self._engine.submit(one.ids, one.settings, id=one.id, turn=one.number)
        self._asked.clear()
        self._engine.step()
        done = [turn for turn, request in self._running.items() if request.done]
        return [(turn, _reply(self._running.pop(turn))) for turn in done]


def _rows_that_fit(most: int, decoder: Decoder, max_length: int) -> int:
    """`most`, halved until the cache takes at most half of the memory that the weights leave."""

    def size(arrays: Any) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))

    on_device, mesh, target = device_memory(), decoder.mesh, with_all_shapes(decoder.target)
    memory = on_device[1] if on_device else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    devices, least = (mesh.size, mesh.shape[DATA]) if mesh else (1, 1)
    room = (memory * (devices if on_device else 1) - size(target) * least) / 2
    cache = size(jax.eval_shape(lambda: target.init_cache(decoder.spec(least, max_length)))) / least
    while most * cache > room and most % (2 * least) == 0:
        most //= 2
    return most


def _reply(request: Request) -> Reply:
    tokenizer, ids = request.tokenizer, request.token_ids
    message = tokenizer.reply_in(request.prompt_ids, ids, request.text) if tokenizer else assistant("")
    return Reply(ids, message, request.finish_reason == "length", request.error)
