"""The one decoder layer that targets and heads share. Attributes are named as checkpoints name them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.errors import JspecError, require
from jspec.core.protocols import Attend
from jspec.models.rope import Rope
from pallas_kernels.common import on_cpu, precision_for

_FEW_ROWS = 128  # Up to this many, a product takes the time that reading its weights does.


# These three are jitted so that a deep model traces each once, which saves seconds at every start.
@jax.jit
def project(x: Float[Array, "*B in"], weight: Float[Array, "*out in"]) -> Array:
    """`x @ weight.T`, in the form that is fastest on this platform."""
    x, rows = x.astype(weight.dtype), math.prod(x.shape[:-1])
    if on_cpu() and weight.ndim > 2:  # A CPU would copy stacked weights at every call.
        return project(x, weight.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], *weight.shape[:-1])
    if on_cpu() and 1 < rows <= _FEW_ROWS:
        # With the weights on the left a CPU passes 8 tokens in 1.5 times the time of one, not 3
        # times, which is what makes a tree pay. The barriers stop XLA from swapping the operands back.
        columns = lax.optimization_barrier(x.reshape(rows, -1).T)
        product = lax.optimization_barrier(jnp.dot(weight, columns, precision=precision_for(x.dtype)))
        return product.T.reshape(*x.shape[:-1], -1)
    return jnp.tensordot(x, weight, (-1, -1), precision=precision_for(x.dtype))


@partial(jax.jit, static_argnames="eps")
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return weight * normed.astype(weight.dtype)


@partial(jax.jit, static_argnums=(1, 2))
def _random_matrix(key: Array, outputs: int, inputs: int) -> Array:
    return jax.random.uniform(key, (outputs, inputs), minval=-(inputs**-0.5), maxval=inputs**-0.5)


@dataclass(frozen=True)
class LayerConfig:
    """The sizes of a Llama-style layer. A target's is `target.layer_config`; `dataclasses.replace` makes a smaller
    one.
    """

    hidden_size: int
    """H, the size of the residual stream."""
    mlp_size: int
    """The MLP's inner size."""
    heads: int
    """Hq, the query heads."""
    kv_heads: int
    """Hkv, the key-value heads, which must divide them."""
    head_size: int
    """D, the size of a head."""
    rope: Rope = Rope()
    """The position embedding."""
    norm_eps: float = 1e-6
    """The epsilon of its norms."""
    qkv_bias: bool = False
    """Whether queries, keys and values have biases."""
    output_bias: bool = False
    """Whether attention's output has one."""
    mlp_bias: bool = False
    """Whether the MLP has them."""
    qk_norm: bool = False
    """Whether queries and keys are normalised, as in Qwen3."""

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "LayerConfig":
        """From a Hugging Face `config`."""
        activation = config.get("hidden_act", "silu")
        require(activation == "silu", f"The activation {activation!r} is not supported, only 'silu'.")
        try:
            hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
            return cls(
                hidden_size,
                config["intermediate_size"],
                heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or hidden_size // heads,
                rope=Rope.from_json(config),
                norm_eps=config.get("rms_norm_eps", cls.norm_eps),
                qkv_bias=bool(config.get("attention_bias")),
                output_bias=bool(config.get("attention_bias")),
                mlp_bias=bool(config.get("mlp_bias")),
            )
        except KeyError as error:
            raise JspecError(f"config.json has no {error}.") from None

    def to_json(self) -> dict[str, Any]:
        """As part of a Hugging Face config."""
        return {
            "model_type": "qwen3" if self.qk_norm else "llama",
            "hidden_act": "silu",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rms_norm_eps": self.norm_eps,
            "attention_bias": self.qkv_bias,
            "mlp_bias": self.mlp_bias,
            **self.rope.to_json(),
        }


class Wide(nnx.Variable):
    """Weights that stay in float32 whatever the model's dtype, since bfloat16 is too coarse for them. Not trained."""


class Linear(nnx.Module):
    """A matrix product, with `weight` [outputs, inputs] and perhaps `bias` [outputs]. Write to them as `weight[...]
    = values`.

    Args:
        inputs: The size of its input.
        outputs: The size of its output.
        rngs: For the first weights, which are uniform within 1 / sqrt(inputs).
        bias: Whether it has a bias, which starts at 0.
    """

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False):
        self.weight = nnx.Param(_random_matrix(rngs.params(), outputs, inputs))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Array) -> Array:
        """[..., outputs], from `x` [..., inputs]."""
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    """A table with one row for each token, read by index or, as an output layer, by product.

    Args:
        weight: [V, H], as an `nnx.Param`.
    """

    def __init__(self, weight: nnx.Variable):
        self.weight = weight

    @classmethod
    def random(cls, tokens: int, size: int, rngs: nnx.Rngs) -> "Embedding":
        """A random table of `tokens` rows of `size`, drawn from `rngs`."""
        return cls(nnx.Param(jax.random.normal(rngs.params(), (tokens, size)) * size**-0.5))

    def __call__(self, tokens: Int[Array, "*B"]) -> Float[Array, "*B H"]:
        """[..., H], the rows of `tokens` [...]."""
        # Two models may pad one vocabulary differently, so an id can lie past the last row.
        return jnp.take(self.weight[...], tokens, axis=0, mode="clip")

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        """Float32 logits [..., V], from `hidden` [..., H]."""
        return project(hidden, self.weight[...]).astype(jnp.float32)


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation (Zhang and Sennrich, 2019, arXiv:1910.07467), with a learned `weight` [size].

    Args:
        size: That of the last axis.
        eps: Added to the mean square.
    """

    def __init__(self, size: int, eps: float):
        self.weight = nnx.Param(jnp.ones(size))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        """`x` [..., size], normalised."""
        return rms_norm(x, self.weight[...], self.eps)

    def gain(self) -> Array:
        """[size], what the normalised input is multiplied by."""
        return self.weight[...]


class MLP(nnx.Module):
    """A gated MLP (SwiGLU; Shazeer, 2020, arXiv:2002.05202).

    Args:
        config: Its sizes.
        rngs: For the first weights.
        activation: The gate's function.
    """

    def __init__(self, config: LayerConfig, rngs: nnx.Rngs, activation: Callable[[Array], Array] = jax.nn.silu):
        self.activation = activation
        self.gate_proj = Linear(config.hidden_size, config.mlp_size, rngs, config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, config.mlp_size, rngs, config.mlp_bias)
        self.down_proj = Linear(config.mlp_size, config.hidden_size, rngs, config.mlp_bias)

    def __call__(self, x: Array) -> Array:
        """[..., H], from `x` [..., H]."""
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Attention(nnx.Module):
    """Grouped-query attention with RoPE. Its `attend` function decides what each token sees.

    Args:
        config: Its sizes.
        index: Its number among the layers that share a cache, from 0.
        inputs: The size of its input.
        rngs: For the first weights.
    """

    def __init__(self, config: LayerConfig, index: int, inputs: int, rngs: nnx.Rngs):
        self.config, self.index = config, index
        size = config.head_size
        self.q_proj = Linear(inputs, config.heads * size, rngs, config.qkv_bias)
        self.k_proj = Linear(inputs, config.kv_heads * size, rngs, config.qkv_bias)
        self.v_proj = Linear(inputs, config.kv_heads * size, rngs, config.qkv_bias)
        self.o_proj = Linear(config.heads * size, config.hidden_size, rngs, config.output_bias)
        self.q_norm = RMSNorm(size, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(size, config.norm_eps) if config.qk_norm else None

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        """[B, T, H], from `x` [B, T, inputs] at `positions` [B, T]. `attend` is a `CachedAttention`, or what a head
        is given.
        """
        queries = self._rotated(self.q_proj(x), self.q_norm, positions)
        mixed = attend(self.index, queries, *self.keys_and_values(x, positions))
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))

    def keys_and_values(self, x: Array, positions: Array) -> tuple[Array, Array]:
        """Each [B, T, Hkv, D], from `x` [B, T, inputs] at `positions` [B, T]."""
        keys = self._rotated(self.k_proj(x), self.k_norm, positions)
        return keys, self.v_proj(x).reshape(keys.shape)

    def _rotated(self, flat: Array, norm: RMSNorm | None, positions: Array) -> Array:
        heads = flat.reshape(*flat.shape[:2], -1, self.config.head_size)
        return self.config.rope.rotate(heads if norm is None else norm(heads), positions)


class DecoderLayer(nnx.Module):
    """A Llama layer: attention and an MLP, each after a norm and added to the residual stream.

    Args:
        config: Its sizes.
        index: Its number among the layers that share a cache, from 0.
        rngs: For the first weights.
        inputs: The size that its attention reads, if `update` is to be given more than H.
        input_norm: Whether it has the first norm.
    """

    def __init__(
        self, config: LayerConfig, index: int, rngs: nnx.Rngs, inputs: int | None = None, input_norm: bool = True
    ):
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps) if input_norm else None
        self.self_attn = Attention(config, index, inputs or config.hidden_size, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = MLP(config, rngs)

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
        x = residual + self.self_attn(attention_input, positions, attend)
        return x + self.mlp(self.post_attention_layernorm(x))
