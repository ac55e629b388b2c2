"""The one pass that runs a target over a finished sample."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jspec.cache.attention import causal_mask
from jspec.cache.spec import StateSpec
from jspec.common.half_width import as_stored
from jspec.common.pytrees import pick
from jspec.core.protocols import Taps
from jspec.hidden_states.source import TokenIds, states_identity
from jspec.models.checkpoint import loaded
from jspec.models.target import Target
from pallas_kernels.back_ends import Kernel


class LocalSource:
    """Runs the target here, on samples of up to `max_length` tokens. A `Checkpoint` is loaded when first needed."""

    def __init__(self, target: Target, max_length: int | None, kernel: Kernel = "xla"):
        max_length = max_length or target.max_positions
        self.target, self._max_length = target, max_length
        self._chunk = min(max_length, 64 if jax.default_backend() == "cpu" else 512)
        self._spec = StateSpec(1, max_length + self._chunk, kernel, target.mesh, longest_pass=self._chunk)

    def identity(self) -> dict[str, Any]:
        return states_identity(self.target)

    def read(self, samples: Sequence[TokenIds], taps: Taps) -> Iterator[np.ndarray]:
        return (self._run(ids, taps) for ids in samples)

    def logprobs(self, prompt: list[int], reply: list[int]) -> list[float]:
        """The log-probability of each token of the reply."""
        return self._run(prompt + reply, None)[len(prompt) - 1 :, 0].tolist()

    def _run(self, ids: TokenIds, taps: Taps | None) -> np.ndarray:
        tokens = np.zeros(self._max_length, np.int32)
        tokens[: len(ids)] = ids
        found = _run(as_stored(loaded(self.target)), tokens, len(ids) - 1, taps, self._spec, self._chunk)
        return np.asarray(found)[: len(ids) - 1]


@partial(jax.jit, static_argnames=("taps", "spec", "chunk"))
def _run(target: Target, tokens: Array, length: Array, taps: Taps | None, spec: StateSpec, chunk: int) -> Array:
    """The taps of the first `length` tokens, or with None for `taps`, the log-probability of the token after each."""

    def run_chunk(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        cache, found = carry
        places = cache.length[0] + jnp.arange(chunk)
        hidden, new, cache = target(tokens[places][None], places[None], causal_mask(1, chunk), cache, taps or ())
        if taps is None:
            new = pick(jax.nn.log_softmax(target.logits(hidden)[0]), tokens[places + 1])[None, :, None]
        return cache.advance(jnp.minimum(length - cache.length, chunk)), found.at[places].set(new[0], mode="drop")

    width, dtype = (1, jnp.float32) if taps is None else (len(taps) * target.hidden_size, target.dtype)
    start = target.init_cache(spec), jnp.zeros((len(tokens), width), dtype)
    return lax.while_loop(lambda carry: carry[0].length[0] < length, run_chunk, start)[1]
