"""The layer that a `LayerPlan` describes. Attributes are named as checkpoints name them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jspec.models.delta_net import DeltaNet
from jspec.models.experts import Mixture
from jspec.models.layers import MLP, Attention, DecoderLayer, Linear, RMSNorm, rms_norm
from jspec.models.plans import LayerPlan


class OffsetNorm(RMSNorm):
    """It multiplies by 1 + weight, in float32."""

    def __init__(self, size: int, eps: float):
        self.weight, self.eps = nnx.Param(jnp.zeros(size)), eps

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.gain(), self.eps).astype(self.weight.dtype)

    def gain(self) -> Array:
        return 1 + self.weight[...].astype(jnp.float32)


def norm_for(plan: LayerPlan, size: int | None = None) -> RMSNorm:
    return (OffsetNorm if plan.offset_norms else RMSNorm)(size or plan.sizes.hidden_size, plan.sizes.norm_eps)


class PlannedAttention(Attention):
    def __init__(self, plan: LayerPlan, index: int, rngs: nnx.Rngs):
        sizes = plan.sizes
        super().__init__(sizes, index, sizes.hidden_size, rngs)
        self.plan = plan
        if plan.gated_attention:  # Each head's query is followed by its gate.
            self.q_proj = Linear(sizes.hidden_size, 2 * sizes.heads * sizes.head_size, rngs, sizes.qkv_bias)
        if sizes.qk_norm:
            self.q_norm, self.k_norm = norm_for(plan, sizes.head_size), norm_for(plan, sizes.head_size)
        self.sinks = nnx.Param(jnp.zeros(sizes.heads)) if plan.sinks else None

    def __call__(self, x: Array, positions: Array, attend: Any) -> Array:
        size, heads = self.config.head_size, self.config.heads
        queries, gates = jnp.split(self.q_proj(x).reshape(*x.shape[:2], heads, -1), [size], axis=-1)
        queries = self._rotated(queries, self.q_norm, positions)
        if self.plan.score_scale is not None:  # `attend` divides by the root of the size.
            queries *= self.plan.score_scale * size**0.5
        sinks = [] if self.sinks is None else [jnp.broadcast_to(self.sinks[...], (len(x), heads))]
        mixed = attend(self.index, queries, *self.keys_and_values(x, positions), *sinks)
        mixed = mixed * jax.nn.sigmoid(gates) if self.plan.gated_attention else mixed
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class PlannedLayer(nnx.Module):
    def __init__(self, plan: LayerPlan, index: int, rngs: nnx.Rngs):
        self.plan, sizes = plan, plan.sizes
        self.input_layernorm, self.post_attention_layernorm = norm_for(plan), norm_for(plan)
        if plan.recurrent:
            self.linear_attn = DeltaNet(sizes, plan.recurrent, index, rngs)
        else:
            self.self_attn = PlannedAttention(plan, index, rngs)
        activation = jax.nn.gelu if plan.gelu else jax.nn.silu
        self.mlp: Any = Mixture(sizes, plan.experts, index, rngs) if plan.experts else MLP(sizes, rngs, activation)
        if plan.output_norms:
            self.attention_output_norm, self.mlp_output_norm = norm_for(plan), norm_for(plan)

    def __call__(self, x: Array, positions: Array, attend: Any) -> Array:
        plan, normed = self.plan, self.input_layernorm(x)
        mixed = self.linear_attn(normed, attend) if plan.recurrent else self.self_attn(normed, positions, attend)
        x += plan.residual_scale * (self.attention_output_norm(mixed) if plan.output_norms else mixed)
        normed = self.post_attention_layernorm(x)
        added = self.mlp(normed, attend) if plan.experts else self.mlp(normed)
        return x + plan.residual_scale * (self.mlp_output_norm(added) if plan.output_norms else added)


def build_layer(plan: LayerPlan, index: int, rngs: nnx.Rngs) -> DecoderLayer | PlannedLayer:
    return DecoderLayer(plan.sizes, index, rngs) if plan.is_llama else PlannedLayer(plan, index, rngs)
