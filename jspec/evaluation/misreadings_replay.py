"""Replay many drafters along the same greedy replies, in memory. All batches have one shape, so they share programs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec import decode
from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, as_pytree, static
from jspec.core.context import DraftContext
from jspec.core.protocols import Commit, Drafter, Taps, select_taps
from jspec.core.sequences import Sequences
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN, Tree, TreeShape
from jspec.decode import Decoder, Round, State
from jspec.engine.config import EngineConfig
from jspec.evaluation.replay import ReplayCache, replaying

Prompts = Sequence[tuple[int, ...]]


class _Recorder(Drafter, Record):
    """Guesses nothing, and keeps the features that it is shown. Its state is those, and their number."""

    taps: Taps = static(())
    hidden_size: int = static(0)
    dtype: Any = static(None)

    def init(self, spec: StateSpec) -> tuple[Array, Array]:
        shape = spec.batch, spec.slots, len(self.taps) * self.hidden_size
        return jnp.zeros(shape, self.dtype), jnp.zeros(spec.batch, jnp.int32)

    def observe(self, state: tuple[Array, Array], commit: Commit) -> tuple[Array, Array]:
        features, length = state
        write = jax.vmap(lambda row, start, new: row.at[start + jnp.arange(len(new))].set(new, mode="drop"))
        return write(features, length, commit.features), length + commit.count

    def propose(self, key: Array, state: Any, shape: TreeShape, context: DraftContext) -> tuple[Tree, Any]:
        return Tree.chain(jnp.zeros((len(key), 1), jnp.int32)), state


class Replays:
    """Records all the `taps` while the target writes its replies, and keeps them for every drafter."""

    def __init__(self, decoder: Decoder, taps: Taps, rows: int, max_length: int, max_new_tokens: int):
        self._decoder, self._taps, self._rows, self._max_length = decoder, taps, rows, max_length
        self._run = partial(_run, chunk=min(EngineConfig().chunk, max_length), most_rounds=max_new_tokens)
        self._recordings: dict[Prompts, tuple[Sequences, ReplayCache]] = {}
        self._lengths: dict[Prompts, int] = {}

    def emitted(self, drafter: Drafter, taps: Taps, prompts: Prompts, new_tokens: int) -> np.ndarray:
        """[rounds, prompts], the tokens that each round gives, up to `new_tokens`, to a drafter that sees `taps`."""
        no_lookup: Any = None  # Only an engine would use one. Here the cache comes filled.
        decoder, batches = replaying(self._decoder.replace(drafter=as_pytree(drafter)), no_lookup), []
        for sequences, recorded in self.recordings(prompts, new_tokens):
            sequences = sequences.replace(limit=np.minimum(sequences.limit, sequences.length + new_tokens))
            cache = recorded.replace(features=select_taps(recorded.features, self._taps, taps))
            batches.append(np.asarray(self._run(decoder, sequences, cache)[1].emitted.count))
        return np.concatenate(batches, axis=1)[:, : len(prompts)]

    def recordings(self, prompts: Prompts, new_tokens: int) -> list[tuple[Sequences, ReplayCache]]:
        """One for each batch. The target runs only if no earlier recording has that many `new_tokens`."""
        batches = [tuple(prompts[start : start + self._rows]) for start in range(0, len(prompts), self._rows)]
        for batch in batches:
            if self._lengths.get(batch, 0) < new_tokens:
                self._recordings[batch], self._lengths[batch] = self._record(batch, new_tokens), new_tokens
        return [self._recordings[batch] for batch in batches]

    def _record(self, prompts: Prompts, new_tokens: int) -> tuple[Sequences, ReplayCache]:
        settings = Settings(max_new_tokens=new_tokens).ending_with(self._decoder.target.end_tokens)
        padded = [*prompts, *[()] * (self._rows - len(prompts))]
        rows = [Sequences.of(prompt, settings, self._max_length, 0, 0) for prompt in padded]
        sequences, target = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows), self._decoder.target
        plain = self._decoder.replace(drafter=_Recorder(self._taps, target.hidden_size, target.dtype), shape=PLAIN)
        state = self._run(plain, sequences, None)[0]
        tokens, features = jax.device_get((state.sequences.tokens, state.drafter[0][:, : self._max_length]))
        return sequences, ReplayCache(tokens, features, np.zeros(self._rows, np.int32))  # type: ignore[arg-type]


@partial(jax.jit, static_argnames=("chunk", "most_rounds"))
def _run(decoder: Decoder, sequences: Sequences, cache: Any, chunk: int, most_rounds: int) -> tuple[State, Round]:
    """Decode a batch to its end, over a recording or, if `cache` is None, live."""
    target: Any = decoder.target
    spec = decoder.spec(*sequences.tokens.shape)
    state = decode.first_state(
        decoder, sequences, target.init_cache(spec) if cache is None else target.with_room(cache, spec)
    )
    return decode.run_rounds(decoder, decode.prefill(decoder, state, chunk), most_rounds, most_rounds)
