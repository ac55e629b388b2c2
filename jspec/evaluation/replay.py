"""A recording in the target's place, so that the one decoding loop gives a drafter's rounds for free.

Under `match` the text does not depend on the drafter, and a drafter sees only the accepted path.
Nodes off the recorded text get wrong results here, but the verifier never visits them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Notes, Record, as_pytree, pick, static
from jspec.core.protocols import SampleKey, Taps
from jspec.core.settings import Settings
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.models.origin import Origin
from jspec.models.target import Target
from jspec.verifiers.match import Match

# A sample's prompt and reply, and the features at the drafter's taps for all but its last token.
Lookup = Callable[[SampleKey], tuple[list[int], np.ndarray]]


class ReplayCache(Record):
    tokens: Int[Array, "B S"]
    features: Float[Array, "B S F"]
    length: Int[Array, "B"]

    def gather(self, path: Array) -> "ReplayCache":
        return self

    def advance(self, count: Array) -> "ReplayCache":
        return self.replace(length=self.length + count)

    def reset(self) -> "ReplayCache":
        return self.replace(length=jnp.zeros_like(self.length))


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


class ReplayTarget(Target, Record):
    """A target with no weights. It has the facts of the model that was recorded, and looks up what that did."""

    vocab_size: int = static()
    hidden_size: int = static()
    max_positions: int = static()
    features: int = static()
    sources: Notes = static()  # The functions `lookup` and `identity`, which play no part in a compiled program.
    origin: Origin = static(Origin())
    dtype: Any = static(None)
    end_tokens: tuple[int, ...] = static(())

    def identity(self) -> dict[str, Any]:
        return self.sources["identity"]()

    def prepare_row(self, cache: ReplayCache, sample: SampleKey) -> ReplayCache:
        tokens, features = self.sources["lookup"](sample)
        filled = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), cache)
        filled.tokens[0, : len(tokens)] = tokens
        if features.size:
            filled.features[0, : len(features)] = features
        return jax.device_put(filled)

    def init_cache(self, spec: StateSpec) -> ReplayCache:
        tokens = jnp.zeros((spec.batch, spec.slots), jnp.int32)
        return ReplayCache(tokens, jnp.zeros((*tokens.shape, self.features), self.dtype), tokens[:, 0])

    def __call__(
        self, tokens: Array, positions: Array, mask: Array, cache: ReplayCache, taps: Taps = ()
    ) -> tuple[Array, Array, Any]:
        # The hidden state is just the token that came next.
        return pick(cache.tokens, positions + 1)[..., None], pick(cache.features, positions), cache

    def logits(self, hidden: Array) -> Any:
        return RecordedLogits(hidden[..., 0], self.vocab_size)


def check_replayable(decoder: Decoder, settings: Settings, config: EngineConfig) -> None:
    require(
        not decoder.drafter.reads_layers,
        "This drafter reads the target's keys and values, which a recording does not hold. Leave replay out.",
    )
    require(
        decoder.verifier.same_text,
        "replay needs the verifier 'match', whose text is the same for every drafter.",
    )
    require(
        not config.adaptive and not config.speculate_up_to,
        "replay needs a fixed tree, so no adaptive or speculate_up_to.",
    )
    require(not settings.logprobs, "replay cannot give logprobs, since it never runs the target.")


def replaying(decoder: Decoder, lookup: Lookup) -> Decoder:
    """The same decoder, with a recording for its target."""
    target = decoder.target
    features = len(decoder.taps) * target.hidden_size
    sizes = target.vocab_size, target.hidden_size, target.max_positions, features
    sources = Notes(lookup=lookup, identity=target.identity)
    recorded = ReplayTarget(*sizes, sources, target.origin, target.dtype, target.end_tokens)
    verifier = as_pytree(RecordedMatch()) if type(decoder.verifier) is Match else decoder.verifier
    return decoder.replace(target=recorded, verifier=verifier)
