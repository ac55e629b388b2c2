"""The one decoder layer, which targets and heads share. Attributes are named as checkpoints name them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.cache.attention import Attend
from jspec.cache.keys_values import KVCache, blank_keys_values
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.models.attention import Attention
from jspec.models.experts import Mixture
from jspec.models.mixer import Mixer
from jspec.models.parts import MLP, Embedding, FusedMLP, Linear, RMSNorm, Wide, norm_for, project
from jspec.models.plans import LLAMA, LayerConfig, LayerPlan, as_plan

__all__ = ["MLP", "Attention", "DecoderLayer", "Embedding", "LayerConfig", "Linear", "RMSNorm", "Wide", "project"]


class DecoderLayer(nnx.Module):
    """A mixer and an MLP, each after a norm and added to the residual stream.

    Args:
        config: The sizes of a Llama layer, whose mixer is attention, or a `LayerPlan` for any other.
        index: Its number among the layers that share a cache, from 0.
        rngs: For the first weights.
        inputs: The size that its attention reads, if `update` is to be given more than H.
        input_norm: Whether it has the first norm.
        fused: Whether one product serves the MLP's gate and up weights, as in a target.
    """

    plan = LLAMA
    self_attn: Attention
    """Its mixer, if that is attention."""

    def __init__(
        self, config: LayerConfig | LayerPlan, index: int, rngs: nnx.Rngs, inputs: int | None = None,
        input_norm: bool = True, fused: bool = False,
    ):  # fmt: skip
        plan = as_plan(config)
        if not plan.is_llama:
            self.plan = plan
        self.input_layernorm = norm_for(plan) if input_norm else None
        if plan.mixer:
            mixer = plan.mixer.build(plan.sizes, index, rngs)
            require(
                getattr(mixer, "index", None) == index,  # Or two layers could share one entry of the cache.
                f"{type(mixer).__name__} must set `index` to the one that its plan's `build` is given, here {index}.",
            )
            setattr(self, plan.mixer.attribute, mixer)
        else:
            self.self_attn = Attention(plan, index, inputs or plan.sizes.hidden_size, rngs)
        self.post_attention_layernorm = norm_for(plan)
        if plan.experts:
            self.mlp: Any = Mixture(plan.sizes, plan.experts, index, rngs)
        else:
            mlp = MLP(plan.sizes, rngs, jax.nn.gelu if plan.gelu else jax.nn.silu)
            self.mlp = FusedMLP(mlp) if fused else mlp
        if plan.output_norms:
            self.attention_output_norm, self.mlp_output_norm = norm_for(plan), norm_for(plan)

    @property
    def mixer(self) -> Mixer:
        """Its attention, or whatever its plan puts in that place."""
        return getattr(self, self.plan.mixer.attribute) if self.plan.mixer else self.self_attn

    def __call__(self, x: Float[Array, "B T H"], positions: Int[Array, "B T"], attend: Attend) -> Array:
        """[B, T, H], from `x` [B, T, H] at `positions` [B, T]. `attend` is a `CachedAttention`, or what a head is
        given.
        """
        return self.update(x, self.norm_input(x), positions, attend)

    def norm_input(self, x: Array) -> Array:
        """`x` [B, T, H] after the first norm."""
        return x if self.input_layernorm is None else self.input_layernorm(x)

    def update(self, residual: Array, attention_input: Array, positions: Array, attend: Attend) -> Array:
        """The layer from its attention on: that reads `attention_input` [B, T, inputs], and is added to `residual`
        [B, T, H]. `positions` and `attend` are as above.
        """
        plan = self.plan
        mixed = self.mixer(attention_input, positions, attend)
        x = residual + self._scaled(self.attention_output_norm(mixed) if plan.output_norms else mixed)
        added = self._feed_forward(x, attend)
        return x + self._scaled(self.mlp_output_norm(added) if plan.output_norms else added)

    def _feed_forward(self, x: Array, attend: Attend) -> Array:
        normed = self.post_attention_layernorm(x)
        return self.mlp(normed, attend) if self.plan.experts else self.mlp(normed)

    def _scaled(self, added: Array) -> Array:
        return added if self.plan.residual_scale == 1 else self.plan.residual_scale * added


def cache_for(
    layers: Sequence[Any], sizes: LayerConfig, windows: tuple[int, ...], spec: StateSpec, dtype: DTypeLike
) -> KVCache:
    """A model's empty cache. A layer that is no `DecoderLayer` gets room for keys and values of these `sizes`, and
    None in place of a layer gets none.
    """

    def entry(index: int, spec: StateSpec) -> Any:
        if isinstance(layers[index], DecoderLayer) and isinstance(layers[index].mixer, Mixer):
            return layers[index].mixer.new_entry(spec, dtype)
        return None if layers[index] is None else blank_keys_values(spec, sizes.kv_heads, sizes.head_size, dtype)

    mixtures = [part for layer in layers if layer for part in vars(layer).values() if isinstance(part, Mixture)]
    counts = {mixture.index: jnp.zeros(spec.batch, jnp.int32) for mixture in mixtures}
    return KVCache.of_entries(spec, len(layers), entry, windows).replace(experts=counts)
