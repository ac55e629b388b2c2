"""What all model families share: the target's interface, on top of a stack of layers."""

from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.attention import Attend, CachedAttention
from jspec.cache.spec import StateSpec
from jspec.common.half_width import nodes_of
from jspec.common.sharding import MODEL
from jspec.core.packing import Packing
from jspec.core.protocols import Taps
from jspec.models.layers import cache_for
from jspec.models.outline import Outline
from jspec.models.weights import Stored
from jspec.storage.identity import options_of


class Model(Outline, nnx.Module):
    """A causal language model, from `load_target`. Each family is a subclass that sets `layer_config`,
    `max_positions`, `embed_tokens`, `layers`, `norm` and `lm_head`.

    Args:
        config: The family's Hugging Face config.
        rngs: For random weights.
    """

    split_outputs: tuple[str, ...] = ()
    """For tensor parallelism, the products whose outputs are split over devices."""
    split_inputs: tuple[str, ...] = ()
    """Those whose inputs are."""

    def __init__(self, config: Mapping[str, Any], rngs: nnx.Rngs):
        raise NotImplementedError

    def __repr__(self) -> str:
        weights = sum(leaf.size for leaf in nodes_of(self))
        sizes = f"{len(self.layers)} layers of size {self.hidden_size}, {self.vocab_size:,} tokens, {weights:,} weights"
        return f"{type(self).__name__}({self.origin.name}: {sizes}, {self.dtype.name})"

    __str__ = __repr__

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        """A checkpoint's `tensor` with its `name` turned into an attribute path, or None if it carries nothing."""
        raise NotImplementedError

    def mesh_axes(self, name: str) -> tuple[str | None, ...]:
        """The mesh axis for each dimension of the tensor whose attribute path is `name`."""
        layer = name.split(".")[-2]
        return (MODEL,) if layer in self.split_outputs else (None, MODEL) if layer in self.split_inputs else ()

    def embed(self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"]) -> Float[Array, "B T H"]:
        """[B, T, H], the input of the first layer for `tokens` [B, T] at `positions` [B, T]."""
        return self.embed_tokens(tokens)

    @property
    def vocab_size(self) -> int:  # type: ignore[override]
        """V, the number of logits."""
        return self.embed_tokens.weight.shape[0]

    @property
    def hidden_size(self) -> int:  # type: ignore[override]
        """H, the size of the residual stream."""
        return self.layer_config.hidden_size

    @property
    def dtype(self) -> Any:
        """That of its weights."""
        return self.embed_tokens.weight.dtype

    @property
    def windows(self) -> tuple[int, ...]:
        """For each layer, how many of the latest tokens it sees. 0, or no entry, is all of them."""
        return ()

    def load(self) -> Self:
        """Itself, since it has its layers."""
        return self

    def architecture(self) -> dict[str, Any]:
        """What the model computes with, apart from its weights."""
        return options_of(self.layer_config) | {"layers": len(self.layers)} | super().architecture()

    def init_cache(self, spec: StateSpec) -> Any:
        """An empty `KVCache` for `spec`, with an entry for each layer."""
        return cache_for(self.layers, self.layer_config, self.windows, spec, self.dtype)

    def forward(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], attend: Attend, taps: Taps = ()
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T F"]]:
        """Run the layers.

        Args:
            tokens: [B, T].
            positions: [B, T].
            attend: Such as a `CachedAttention`.
            taps: The layers whose input to return.

        Returns:
            The last hidden state [B, T, H], after the final norm, and the taps side by side [B, T, F].
        """
        stream = [self.embed(tokens, positions)]
        for layer, more in zip(self.layers, self._inputs_by_layer(tokens, stream[0]), strict=True):
            stream.append(layer(stream[-1], positions, attend, *more))
        stream.append(self.norm(stream[-1]))
        return stream[-1], jnp.concatenate([stream[tap] for tap in taps] or [stream[0][..., :0]], axis=-1)

    def _inputs_by_layer(self, tokens: Array, embedded: Array) -> list[tuple[Array, ...]]:
        """What each layer is given besides the residual stream."""
        return [()] * len(self.layers)

    def __call__(
        self, tokens: Array, positions: Array, mask: Bool[Array, "B T N"], cache: Any, taps: Taps = ()
    ) -> tuple[Array, Array, Any]:
        """`forward` of `tokens`, `positions` and `taps`, over `cache` under `mask` [B, T, N]. It also returns the
        cache, with these tokens in its scratch.
        """
        attend = CachedAttention(cache, mask)
        return *self.forward(tokens, positions, attend, taps), attend.cache

    def run_packed(
        self, packing: Packing, tokens: Array, positions: Array, mask: Array, cache: Any, taps: Taps = ()
    ) -> tuple[Array, Array, Any]:
        """`__call__` of `tokens`, `positions`, `mask`, `cache` and `taps`, with the layers run on only the tokens
        that `packing` keeps. A subclass with a `__call__` of its own runs them all.
        """
        if type(self).__call__ is not Model.__call__:
            return self(tokens, positions, mask, cache, taps)
        attend = packing.attend(cache, mask)
        hidden, features = self.forward(packing.pack(tokens), packing.pack(positions), attend, taps)
        return packing.unpack(hidden), packing.unpack(features), attend.cache

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        """Float32 logits [..., V], from `hidden` [..., H]."""
        return self.capped(self.output_head.logits(hidden))
