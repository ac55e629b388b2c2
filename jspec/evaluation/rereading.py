"""Run the target over a finished sample, outside any timing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jspec.cache.attention import causal_mask
from jspec.common.pytrees import pick
from jspec.core.protocols import taps_of
from jspec.decode import Decoder
from jspec.engine.batch import Flat
from jspec.engine.config import EngineConfig
from jspec.engine.requests import Sample


def reread(decoder: Decoder, sample: Sample, config: EngineConfig) -> tuple[np.ndarray, np.ndarray]:
    """The features at the drafter's taps for all but the last token, and the log-probability of each new token."""
    ids = sample.prompt_ids + sample.token_ids
    tokens = np.zeros(config.max_length or len(ids), np.int32)
    tokens[: len(ids)] = ids
    found = _reread(Flat.of(decoder), tokens, len(ids) - 1, min(config.chunk, len(tokens)))
    features, logprobs = (np.asarray(array)[: len(ids) - 1] for array in found)
    return features, logprobs[len(sample.prompt_ids) - 1 :]


@partial(jax.jit, static_argnames="chunk")
def _reread(flat: Flat, tokens: Array, length: Array, chunk: int) -> tuple[Array, Array]:
    decoder = flat.decoder
    target, taps = decoder.target, taps_of(decoder.drafter)

    def read_chunk(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        cache, features, logprobs = carry
        places = cache.length[0] + jnp.arange(chunk)
        hidden, tapped, cache = target(tokens[places][None], places[None], causal_mask(1, chunk), cache, taps)
        scores = pick(jax.nn.log_softmax(target.logits(hidden)[0]), tokens[places + 1])
        return (
            cache.advance(jnp.minimum(length - cache.length, chunk)),
            features.at[places].set(tapped[0], mode="drop"),
            logprobs.at[places].set(scores, mode="drop"),
        )

    cache = target.init_cache(decoder.spec(1, len(tokens)))
    empty = jnp.zeros((len(tokens), len(taps) * target.hidden_size), target.dtype), jnp.zeros(len(tokens))
    return lax.while_loop(lambda carry: carry[0].length[0] < length, read_chunk, (cache, *empty))[1:]
