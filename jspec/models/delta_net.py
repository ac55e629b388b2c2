"""The Gated DeltaNet layer (Yang et al., 2025, arXiv:2412.06464). Its `attend` decides what each token follows."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jspec.cache.delta_rule import DeltaInputs
from jspec.models.layers import LayerConfig, Linear, RMSNorm, Wide
from jspec.models.plans import DeltaPlan


class _Convolution(nnx.Module):
    def __init__(self, channels: int, taps: int, rngs: nnx.Rngs):
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (channels, 1, taps)) * taps**-0.5)

    def __call__(self, latest: Float[Array, "B T taps C"]) -> Float[Array, "B T C"]:
        return (latest.astype(jnp.float32) * self.weight[...][:, 0].T).sum(axis=2)


class DeltaNet(nnx.Module):
    def __init__(self, sizes: LayerConfig, plan: DeltaPlan, index: int, rngs: nnx.Rngs):
        self.plan, self.index = plan, index
        size, heads = sizes.hidden_size, plan.value_heads
        self.in_proj_qkv = Linear(size, plan.channels, rngs)
        self.in_proj_z = Linear(size, heads * plan.value_size, rngs)
        self.in_proj_a, self.in_proj_b = Linear(size, heads, rngs), Linear(size, heads, rngs)
        self.conv1d = _Convolution(plan.channels, plan.taps, rngs)
        self.A_log, self.dt_bias = Wide(jnp.zeros(heads)), Wide(jnp.zeros(heads))
        self.norm = RMSNorm(plan.value_size, sizes.norm_eps)
        self.out_proj = Linear(heads * plan.value_size, size, rngs)

    def __call__(self, x: Float[Array, "B T H"], attend: Any) -> Float[Array, "B T H"]:
        plan, width = self.plan, self.plan.key_heads * self.plan.key_size
        convolved = jax.nn.silu(self.conv1d(attend.latest(self.index, self.in_proj_qkv(x), plan.taps)))
        queries, keys, values = jnp.split(convolved, [width, 2 * width], axis=-1)
        rates = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias[...])
        inputs = DeltaInputs(
            self._unit_heads(queries) * plan.key_size**-0.5,
            self._unit_heads(keys),
            values.reshape(*x.shape[:2], plan.value_heads, -1),
            -jnp.exp(self.A_log[...]) * rates,
            jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)),
        )
        read = self.norm(attend.delta_rule(self.index, inputs)).reshape(*x.shape[:2], -1)
        return self.out_proj(read * jax.nn.silu(self.in_proj_z(x).astype(jnp.float32)))

    def _unit_heads(self, flat: Array) -> Array:
        """Each of length 1, and repeated for the value heads that it serves."""
        heads = flat.reshape(*flat.shape[:2], self.plan.key_heads, -1)
        heads *= lax.rsqrt((heads * heads).sum(axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(heads, self.plan.value_heads // self.plan.key_heads, axis=2)
