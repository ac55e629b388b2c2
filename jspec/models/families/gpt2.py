"""GPT-2: learned positions, LayerNorm and fused projections. It shares no layer with the others."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jspec.cache.attention import Attend
from jspec.common.errors import require
from jspec.models.layers import Embedding, LayerConfig, Linear
from jspec.models.model import Model
from jspec.models.weights import Stored

_REQUIRED = {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_REQUIRED |= {"add_cross_attention": False, "tie_word_embeddings": True}
_NAMES = {"wte.": "embed_tokens.", "ln_f.": "norm.", "h.": "layers.", "attn.c_": "attn_", "mlp.c_": "mlp_"}


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float):
        self.weight, self.bias, self.eps = nnx.Param(jnp.ones(size)), nnx.Param(jnp.zeros(size)), eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = jax.nn.standardize(wide, variance=wide.var(axis=-1, keepdims=True), epsilon=self.eps)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: LayerConfig, index: int, rngs: nnx.Rngs):
        size, self.index, self.head_size = config.hidden_size, index, config.head_size
        self.ln_1, self.ln_2 = LayerNorm(size, config.norm_eps), LayerNorm(size, config.norm_eps)
        self.attn_attn, self.attn_proj = Linear(size, 3 * size, rngs, bias=True), Linear(size, size, rngs, bias=True)
        self.mlp_fc = Linear(size, config.mlp_size, rngs, bias=True)
        self.mlp_proj = Linear(config.mlp_size, size, rngs, bias=True)

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        heads = self.attn_attn(self.ln_1(x)).reshape(*x.shape[:2], -1, self.head_size)
        x += self.attn_proj(attend(self.index, *jnp.split(heads, 3, axis=2)).reshape(x.shape))
        return x + self.mlp_proj(jax.nn.gelu(self.mlp_fc(self.ln_2(x))))


class GPT2(Model):
    split_outputs, split_inputs = ("mlp_fc",), ("attn_proj", "mlp_proj")

    def __init__(self, config: Mapping[str, Any], rngs: nnx.Rngs):
        for key, value in _REQUIRED.items():
            require(config.get(key, value) == value, f"GPT-2 with {key} = {config.get(key)!r} is not supported.")
        size, heads, eps = config["n_embd"], config["n_head"], config["layer_norm_epsilon"]
        self.layer_config = LayerConfig(size, config["n_inner"] or 4 * size, heads, heads, size // heads, norm_eps=eps)
        self.max_positions = config["n_positions"]
        self.embed_tokens = Embedding.random(config["vocab_size"], size, rngs)
        self.wpe = Embedding.random(self.max_positions, size, rngs)
        self.layers = nnx.List([Block(self.layer_config, index, rngs) for index in range(config["n_layer"])])
        self.norm = LayerNorm(size, eps)
        self.lm_head = None

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self.embed_tokens(tokens) + self.wpe(positions)

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        if name.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        if ".c_" in name and name.endswith(".weight"):  # GPT-2 stores these as [in, out].
            tensor = tensor.changed(lambda array: array.T, tensor.shape[::-1])
        name = name.removeprefix("transformer.")
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours, 1)
        return name, tensor
