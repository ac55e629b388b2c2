"""A recording in the target's place, so that the one decoding loop gives a drafter's rounds for free.

Under `match` the text does not depend on the drafter, and a drafter sees only the accepted path.
Nodes off the recorded text get wrong answers here, but the verifier never visits them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jspec.cache import StateSpec
from jspec.decode import Decoder
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.methods import model_of
from jspec.engine.requests import Request
from jspec.errors import require
from jspec.evaluation.conversations import SampleKey, key_of
from jspec.models.model import Origin
from jspec.protocols import Taps, taps_of, trait
from jspec.pytrees import Record, as_pytree, pick, static
from jspec.settings import Settings
from jspec.verifiers.match import Match

# A sample's prompt and output, and the features at the drafter's taps for all but its last token.
Lookup = Callable[[SampleKey], tuple[list[int], np.ndarray]]


class ReplayCache(Record):
    tokens: Int[Array, "B S"]
    features: Float[Array, "B S F"]
    length: Int[Array, "B"]

    def gather(self, path: Array) -> "ReplayCache":
        return self

    def advance(self, count: Array) -> "ReplayCache":
        return self.replace(length=self.length + count)


class RecordedLogits(Record):
    """Logits with all their mass on the recorded tokens. A row is built only if it is indexed."""

    tokens: Int[Array, "*B N"]
    vocab_size: int = static()

    def __getitem__(self, nodes: Any) -> Float[Array, "*B V"]:
        # A point mass stays one under any penalty, temperature, top-k and top-p.
        return jnp.where(self.tokens[nodes][..., None] == jnp.arange(self.vocab_size), jnp.float32(0), -jnp.inf)


class RecordedMatch(Match):
    """Reads the token that `Match` would draw, which saves a pass over the vocabulary at each node."""

    def token_after(self, node: Array, key: Array, position: Array, target_probs: Any) -> Array:
        return target_probs.logits.tokens[node]


class ReplayTarget(Record):
    vocab_size: int = static()
    max_positions: int = static()
    end_tokens: tuple[int, ...] = static()
    features: int = static()
    dtype: Any = static()
    origin: Origin = static()

    @property
    def tokenizer(self) -> Any:
        return self.origin.require_tokenizer("text")

    def init_cache(self, spec: StateSpec) -> ReplayCache:
        tokens = jnp.zeros((spec.batch, spec.slots), jnp.int32)
        return ReplayCache(tokens, jnp.zeros((*tokens.shape, self.features), self.dtype), tokens[:, 0])

    def __call__(
        self, tokens: Array, positions: Array, mask: Array, cache: ReplayCache, taps: Taps
    ) -> tuple[Array, Array, Any]:
        # The hidden state is just the token that came next.
        return pick(cache.tokens, positions + 1)[..., None], pick(cache.features, positions), cache

    def logits(self, hidden: Array) -> Any:
        return RecordedLogits(hidden[..., 0], self.vocab_size)


def check_replayable(decoder: Decoder, settings: Settings, config: EngineConfig) -> None:
    require(
        trait(decoder.verifier, "same_text"),
        "replay needs the verifier 'match', whose text is the same for every drafter.",
    )
    require(
        not config.adaptive and not config.speculate_up_to,
        "replay needs a fixed tree, so no adaptive or speculate_up_to.",
    )
    require(not settings.logprobs, "replay cannot give logprobs, since it never runs the target.")


class ReplayEngine(Engine):
    def __init__(self, decoder: Decoder, config: EngineConfig, lookup: Lookup):
        target = model_of(decoder)
        features = len(taps_of(decoder.drafter)) * target.hidden_size
        stand_in = ReplayTarget(
            target.vocab_size, target.max_positions, target.end_tokens, features, target.dtype, target.origin
        )
        verifier = as_pytree(RecordedMatch()) if type(decoder.verifier) is Match else decoder.verifier
        super().__init__(decoder.replace(target=stand_in, verifier=verifier), config)
        self._lookup = lookup

    def _begin(self, batch: Batch, request: Request) -> None:
        tokens, features = self._lookup(key_of(request))
        cache = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), batch.staging.cache)
        cache.tokens[0, : len(tokens)], cache.features[0, : len(features)] = tokens, features
        batch.staging = batch.staging.replace(cache=jax.device_put(cache))
        super()._begin(batch, request)
