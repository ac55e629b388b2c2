"""A recording in the target's place, so that the one decoding loop gives a drafter's rounds for free.

Under `match` the text does not depend on the drafter, and a drafter sees only the accepted path.
Nodes off the recorded text get wrong results here, but the verifier never visits them.

A layer's keys and values follow from its input. So for a drafter that reads them, a recording holds that input as one
more tap, and replay runs that layer alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jspec.cache.attention import CachedAttention, causal_mask
from jspec.cache.keys_values import KVCache, LayerView
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Notes, Record, as_pytree, pick, static
from jspec.core.protocols import SampleKey, Taps, select_taps
from jspec.core.settings import Settings
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.models.layers import LayerConfig, cache_for
from jspec.models.origin import Origin
from jspec.models.outline import Outline
from jspec.models.target import Target
from jspec.verifiers.match import Match

# A sample's prompt and reply, and the features at the `recorded_taps` for all but its last token.
Lookup = Callable[[SampleKey], tuple[list[int], np.ndarray]]


class ReplayCache(Record):
    tokens: Int[Array, "B S"]
    features: Float[Array, "B S F"]
    length: Int[Array, "B"]
    keys_values: Any = None  # A `KVCache` of the layers that the drafter reads, if there are any. Its length is unused.

    def view(self, layer: int) -> LayerView:
        return self.keys_values.replace(length=self.length).view(layer)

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


class ReadLayers(Record):
    """The target's layers whose keys and values the drafter reads."""

    layers: tuple[Any, ...]  # With None for all the others.
    sizes: LayerConfig = static()
    windows: tuple[int, ...] = static()

    def empty_cache(self, spec: StateSpec, dtype: Any) -> KVCache:
        return cache_for(self.layers, self.sizes, self.windows, spec, dtype).replace(experts={})

    def written(self, cache: KVCache, features: Float[Array, "B S F"], taps: Taps, count: int) -> KVCache:
        """With the next `count` tokens in its scratch. XLA drops all of a layer that comes after the write."""
        positions = cache.length[:, None] + jnp.arange(count)
        attend, inputs = CachedAttention(cache, causal_mask(*positions.shape)), pick(features, positions)
        for index, layer in enumerate(self.layers):
            if layer is not None:
                layer(select_taps(inputs, taps, (index,)), positions, attend)
        return attend.cache


class ReplayTarget(Target, Record):
    """It has the facts of the model that was recorded, and looks up what that did."""

    vocab_size: int = static()
    hidden_size: int = static()
    max_positions: int = static()
    taps: Taps = static()  # Those that were recorded.
    sources: Notes = static()  # The functions `lookup` and `identity`, which play no part in a compiled program.
    origin: Origin = static(Origin())
    dtype: Any = static(None)
    end_tokens: tuple[int, ...] = static(())
    read_layers: ReadLayers | None = None

    def identity(self) -> dict[str, Any]:
        return self.sources["identity"]()

    def prepare_row(self, cache: ReplayCache, sample: SampleKey) -> ReplayCache:
        tokens, features = self.sources["lookup"](sample)
        filled = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), cache.replace(keys_values=None))
        filled.tokens[0, : len(tokens)] = tokens
        if features.size:
            filled.features[0, : len(features)] = features
        return jax.device_put(filled).replace(keys_values=cache.keys_values)

    def init_cache(self, spec: StateSpec) -> ReplayCache:
        tokens = jnp.zeros((spec.batch, spec.slots), jnp.int32)
        features = jnp.zeros((*tokens.shape, len(self.taps) * self.hidden_size), self.dtype)
        return self.with_room(ReplayCache(tokens, features, tokens[:, 0]), spec)

    def with_room(self, cache: ReplayCache, spec: StateSpec) -> ReplayCache:
        """`cache`, with room for the keys and values that the drafter reads."""
        return cache.replace(keys_values=self.read_layers and self.read_layers.empty_cache(spec, self.dtype))

    def with_next(self, cache: ReplayCache, count: int) -> ReplayCache:
        """`cache`, with the keys and values of its next `count` tokens. An accepted path is the first of those."""
        if self.read_layers is None:
            return cache
        own = cache.keys_values.replace(length=cache.length)
        return cache.replace(keys_values=self.read_layers.written(own, cache.features, self.taps, count))

    def __call__(
        self, tokens: Array, positions: Array, mask: Array, cache: ReplayCache, taps: Taps = ()
    ) -> tuple[Array, Array, Any]:
        features = select_taps(pick(cache.features, positions), self.taps, taps)
        # The hidden state is just the token that came next.
        return pick(cache.tokens, positions + 1)[..., None], features, self.with_next(cache, tokens.shape[1])

    def logits(self, hidden: Array) -> Any:
        return RecordedLogits(hidden[..., 0], self.vocab_size)


def recorded_taps(decoder: Decoder) -> Taps:
    """The drafter's taps, and then the inputs of the layers whose keys and values it reads."""
    return (*decoder.taps, *sorted({*decoder.drafter.reads_layers} - {*decoder.taps}))


def can_replay_layers(decoder: Decoder) -> bool:
    return not decoder.drafter.reads_layers or isinstance(decoder.target, Outline)


def check_replayable(decoder: Decoder, settings: Settings, config: EngineConfig) -> None:
    require(
        can_replay_layers(decoder),
        "Replay can make the keys and values that this drafter reads only for a jspec.Model. Leave replay out.",
    )
    model = getattr(decoder.target, "shapes", decoder.target)
    for layer in decoder.drafter.reads_layers:  # One that has no view is refused before anything is recorded.
        jax.eval_shape(lambda layer=layer: model.init_cache(StateSpec(1, 1)).view(layer))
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
    sizes = target.vocab_size, target.hidden_size, target.max_positions, recorded_taps(decoder)
    sources = Notes(lookup=lookup, identity=target.identity)
    read = _read_layers(target, indices) if (indices := sorted({*decoder.drafter.reads_layers})) else None
    recorded = ReplayTarget(*sizes, sources, target.origin, target.dtype, target.end_tokens, read)
    verifier = as_pytree(RecordedMatch()) if type(decoder.verifier) is Match else decoder.verifier
    return decoder.replace(target=recorded, verifier=verifier, logits_function=None)  # The recording obeyed that.


def _read_layers(target: Any, indices: list[int]) -> ReadLayers:
    layers, windows = (
        dict(zip(indices, target.layers_at(indices), strict=True)),
        getattr(target, "shapes", target).windows,
    )
    own_windows = tuple(window * (index in layers) for index, window in enumerate(windows))
    return ReadLayers(tuple(map(layers.get, range(len(target.layers)))), target.layer_config, own_windows)
