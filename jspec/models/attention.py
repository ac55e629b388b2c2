"""The attention mixer. Its passes are `attend`'s own, since each way to train a head shows it other keys."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jspec.cache.attention import Attend
from jspec.cache.keys_values import blank_keys_values
from jspec.cache.spec import StateSpec
from jspec.models.mixer import Mixer
from jspec.models.parts import Linear, RMSNorm, norm_for
from jspec.models.plans import LLAMA, LayerConfig, LayerPlan, as_plan
from pallas_kernels.common import HeadShape


class Attention(Mixer):
    """Grouped-query attention with RoPE. Its `attend` function decides what each token sees.

    Args:
        config: Its sizes, or a `LayerPlan`.
        index: Its number among the layers that share a cache, from 0.
        inputs: The size of its input.
        rngs: For the first weights.
    """

    plan = LLAMA

    def __init__(self, config: LayerConfig | LayerPlan, index: int, inputs: int, rngs: nnx.Rngs):
        plan = as_plan(config)
        if not plan.is_llama:
            self.plan = plan
        sizes, size = plan.sizes, plan.sizes.head_size
        self.config, self.index = sizes, index
        query_size = 2 * size if plan.gated_attention else size  # Each head's query is followed by its gate.
        self.q_proj = Linear(inputs, sizes.heads * query_size, rngs, sizes.qkv_bias)
        self.k_proj = Linear(inputs, sizes.kv_heads * size, rngs, sizes.qkv_bias)
        self.v_proj = Linear(inputs, sizes.kv_heads * size, rngs, sizes.qkv_bias)
        self.o_proj = Linear(sizes.heads * size, sizes.hidden_size, rngs, sizes.output_bias)
        self.q_norm = norm_for(plan, size) if sizes.qk_norm else None
        self.k_norm = norm_for(plan, size) if sizes.qk_norm else None
        if plan.sinks:
            self.sinks = nnx.Param(jnp.zeros(sizes.heads))

    @property
    def head_shape(self) -> HeadShape:
        """The numbers and sizes of its heads, by which a kernel is chosen."""
        return HeadShape.plain(self.config.heads, self.config.kv_heads, self.config.head_size)

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> Any:
        """A pool of pages of `dtype`, for the keys and values of `spec`'s slots."""
        return blank_keys_values(spec, self.config.kv_heads, self.config.head_size, dtype)

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        """[B, T, H], from `x` [B, T, inputs] at `positions` [B, T]. `attend` is a `CachedAttention`, or what a head
        is given.
        """
        plan, size, heads = self.plan, self.config.head_size, self.config.heads
        queries = self.q_proj(x)
        if plan.gated_attention:
            queries, gates = jnp.split(queries.reshape(*x.shape[:2], heads, -1), 2, axis=-1)
        queries = self._rotated(queries, self.q_norm, positions)
        if plan.score_scale is not None:  # `attend` divides by the root of the size.
            queries *= plan.score_scale * size**0.5
        sinks = [jnp.broadcast_to(self.sinks[...], (len(x), heads))] if plan.sinks else []
        mixed = attend(self.index, queries, *self.keys_and_values(x, positions), *sinks)
        if plan.gated_attention:
            mixed *= jax.nn.sigmoid(gates)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))

    def keys_and_values(self, x: Array, positions: Array) -> tuple[Array, Array]:
        """Each [B, T, Hkv, D], from `x` [B, T, inputs] at `positions` [B, T]."""
        keys = self._rotated(self.k_proj(x), self.k_norm, positions)
        return keys, self.v_proj(x).reshape(keys.shape)

    def _rotated(self, flat: Array, norm: RMSNorm | None, positions: Array) -> Array:
        heads = flat.reshape(*flat.shape[:2], -1, self.config.head_size)
        return self.config.rope.rotate(heads if norm is None else norm(heads), positions)
