"""Multi-head latent attention (DeepSeek-AI, 2024, arXiv:2405.04434), which caches one small vector for each token.

Each head's key and value are linear in that latent. So the key's matrix is applied to the query, and the value's to
the output, which leaves attention with a single key head: a rotary part, and then the latent, which is also the value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jspec.cache.attention import Attend
from jspec.cache.pool import Pool
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.models.mixer import Mixer
from jspec.models.parts import Linear, RMSNorm
from jspec.models.plans import LayerConfig
from jspec.models.rope import Rope
from pallas_kernels.common import HeadShape, precision_for

_INNER_EPS = 1e-6  # As in transformers, whatever rms_norm_eps is. vLLM uses that.


@dataclass(frozen=True)
class LatentPlan:
    latent_size: int
    query_rank: int | None  # None is one full matrix.
    plain_size: int  # The part of a head's query and key that is not rotated.
    rotary_size: int
    value_size: int
    rope: Rope
    interleaved: bool  # Whether RoPE pairs neighbouring channels, and not the two halves.
    scale: float  # Of the scores.
    bias: bool
    attribute: ClassVar = "self_attn"

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "LatentPlan":
        rope, gain = _rope_and_gain(config)
        require(rope.fraction == 1, "Latent attention does not support partial_rotary_factor.")
        plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        return cls(
            config["kv_lora_rank"], config["q_lora_rank"], plain, rotary, config["v_head_dim"], rope,
            bool(config.get("rope_interleave", True)), gain / math.sqrt(plain + rotary), config["attention_bias"],
        )  # fmt: skip

    def build(self, sizes: LayerConfig, index: int, rngs: nnx.Rngs) -> "LatentAttention":
        return LatentAttention(self, sizes, index, rngs)


def _rope_and_gain(config: Mapping[str, Any]) -> tuple[Rope, float]:
    """DeepSeek moves YaRN's gain from the rotary part to the whole score, by `mscale` and `mscale_all_dim`."""
    options = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rotary, whole = options.pop("mscale", None), options.pop("mscale_all_dim", None)
    slope = 0.1 * math.log(max(options.get("factor") or 1, 1))
    if slope and rotary and whole and options.get("attention_factor") is None:
        options["attention_factor"] = (1 + slope * rotary) / (1 + slope * whole)
    return Rope.from_json({**config, "rope_parameters": options}), (1 + slope * (whole or 0)) ** 2


class LatentAttention(Mixer):
    def __init__(self, plan: LatentPlan, sizes: LayerConfig, index: int, rngs: nnx.Rngs):
        self.plan, self.heads, self.index = plan, sizes.heads, index
        size, query_size = sizes.hidden_size, sizes.heads * (plan.plain_size + plan.rotary_size)
        if plan.query_rank:
            self.q_a_proj = Linear(size, plan.query_rank, rngs, plan.bias)
            self.q_a_layernorm = RMSNorm(plan.query_rank, _INNER_EPS)
            self.q_b_proj = Linear(plan.query_rank, query_size, rngs)
        else:
            self.q_proj = Linear(size, query_size, rngs)
        self.kv_a_proj_with_mqa = Linear(size, plan.latent_size + plan.rotary_size, rngs, plan.bias)
        self.kv_a_layernorm = RMSNorm(plan.latent_size, _INNER_EPS)
        self.kv_b_proj = Linear(plan.latent_size, sizes.heads * (plan.plain_size + plan.value_size), rngs)
        self.o_proj = Linear(sizes.heads * plan.value_size, size, rngs, plan.bias)

    @property
    def head_shape(self) -> HeadShape:
        width = self.plan.rotary_size + self.plan.latent_size
        return HeadShape(self.heads, 1, width, self.plan.latent_size, width)

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> Pool:
        shape = self.head_shape
        return Pool.empty(spec, shape.kv_heads, shape.key_size, shape.value_size, shape.width, dtype)

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        plan = self.plan
        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if plan.query_rank else self.q_proj(x)
        plain, rotary = jnp.split(queries.reshape(*x.shape[:2], self.heads, -1), [plan.plain_size], axis=-1)
        latent, rotary_key = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [plan.latent_size], axis=-1)
        latent, by_head = self.kv_a_layernorm(latent), self.kv_b_proj.weight[...]
        to_key, to_value = jnp.split(by_head.reshape(self.heads, -1, plan.latent_size), [plan.plain_size], axis=1)
        product = partial(jnp.einsum, precision=precision_for(x.dtype))
        queries = jnp.concatenate([self._rotated(rotary, positions), product("bthd,hdr->bthr", plain, to_key)], -1)
        keys = jnp.concatenate([self._rotated(rotary_key, positions), latent], -1)
        scale = plan.scale * math.sqrt(keys.shape[-1])  # `attend` divides by that root.
        mixed = attend(self.index, (queries.astype(jnp.float32) * scale).astype(keys.dtype), keys, latent)
        return self.o_proj(product("bthr,hdr->bthd", mixed, to_value).reshape(*x.shape[:2], -1))

    def _rotated(self, heads: Array, positions: Array) -> Array:
        if self.plan.interleaved:  # Queries and keys are reordered alike, which leaves their products as they are.
            heads = heads.reshape(*heads.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(heads.shape)
        return self.plan.rope.rotate(heads, positions)
