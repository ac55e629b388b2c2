"""Gemma 4's layer, which its assistants share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.cache.attention import Attend
from jspec.cache.spec import StateSpec
from jspec.models.attention import Attention
from jspec.models.experts import Mixture, Router
from jspec.models.layers import DecoderLayer
from jspec.models.parts import Linear, norm_for, rms_norm
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan

# Gemma's "post_attention" norm is of attention's output. Elsewhere that name is for the MLP's input.
NORM_NAMES = {
    "post_attention_layernorm.": "attention_output_norm.",
    "pre_feedforward_layernorm.": "post_attention_layernorm.",
    "post_feedforward_layernorm.": "mlp_output_norm.",
}


@dataclass(frozen=True)
class AttentionPlan:
    reads: int | None = None  # The layer whose keys and values it attends to, if it makes none.
    keys_are_values: bool = False  # Whether one product serves both.
    attribute: ClassVar = "self_attn"

    def build(self, sizes: LayerConfig, index: int, rngs: nnx.Rngs) -> "Gemma4Attention":
        return Gemma4Attention(sizes, self, index, rngs)


@dataclass(frozen=True)
class Gemma4Plan(LayerPlan):
    mixer: AttentionPlan = AttentionPlan()
    output_norms: bool = True
    gelu: bool = True
    side_experts: ExpertPlan | None = None  # They run beside the MLP, and not in its place.
    input_size: int = 0  # Of its per-layer input.


class Gemma4Attention(Attention):
    """Its scores have the scale 1, and its values a norm with no weight."""

    def __init__(self, sizes: LayerConfig, own: AttentionPlan, index: int, rngs: nnx.Rngs):
        super().__init__(sizes, index, sizes.hidden_size, rngs)
        self.own = own
        if own.reads is not None or own.keys_are_values:
            del self.v_proj
        if own.reads is not None:
            del self.k_proj, self.k_norm

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> Any:
        return super().new_entry(spec, dtype) if self.own.reads is None else None

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        # `attend` divides by the root of the size.
        queries = self._rotated(self.q_proj(x), self.q_norm, positions) * self.config.head_size**0.5
        if self.own.reads is None:
            mixed = attend(self.index, queries, *self.keys_and_values(x, positions))
        else:
            mixed = attend(self.own.reads, queries, None, None)  # type: ignore[arg-type]
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))

    def keys_and_values(self, x: Array, positions: Array) -> tuple[Array, Array]:
        flat = self.k_proj(x)
        keys = self._rotated(flat, self.k_norm, positions)
        values = flat if self.own.keys_are_values else self.v_proj(x)
        return keys, _unit_size(values.reshape(keys.shape), self.config.norm_eps)


class _ScaledRouter(Router):
    def __init__(self, sizes: LayerConfig, plan: ExpertPlan, rngs: nnx.Rngs):
        super().__init__(sizes.hidden_size, plan, rngs)
        self.scale, self.per_expert_scale = nnx.Param(jnp.ones(sizes.hidden_size)), nnx.Param(jnp.ones(plan.count))
        self.eps = sizes.norm_eps

    def choose(self, x: Array) -> tuple[Array, Array]:
        chosen, weights = super().choose(_unit_size(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5)
        return chosen, weights * self.per_expert_scale[...][chosen]


class Gemma4Layer(DecoderLayer):
    plan: Gemma4Plan
    self_attn: Gemma4Attention

    def __init__(self, plan: Gemma4Plan, index: int, rngs: nnx.Rngs, fused: bool = False):
        super().__init__(plan, index, rngs, fused=fused)
        size = plan.sizes.hidden_size
        self.layer_scalar = nnx.Param(jnp.ones(1))
        if plan.side_experts:
            self.moe = Mixture(plan.sizes, plan.side_experts, index, rngs)
            self.moe.gate = _ScaledRouter(plan.sizes, plan.side_experts, rngs)
            self.pre_feedforward_layernorm_2 = norm_for(plan)
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm_for(plan), norm_for(plan)
        if plan.input_size:
            self.per_layer_input_gate = Linear(size, plan.input_size, rngs)
            self.per_layer_projection = Linear(plan.input_size, size, rngs)
            self.post_per_layer_input_norm = norm_for(plan)

    def __call__(
        self, x: Array, positions: Array, attend: Attend, own_input: Float[Array, "B T P"] | None = None
    ) -> Array:
        x = super().__call__(x, positions, attend)
        if own_input is not None:
            gated = jax.nn.gelu(self.per_layer_input_gate(x)) * own_input
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar[...]

    def _feed_forward(self, x: Array, attend: Attend) -> Array:
        dense = super()._feed_forward(x, attend)
        if not self.plan.side_experts:
            return dense
        routed = self.moe(self.pre_feedforward_layernorm_2(x), attend, to_route=x)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


def _unit_size(x: Array, eps: float) -> Array:
    return rms_norm(x, jnp.ones(x.shape[-1], x.dtype), eps)
