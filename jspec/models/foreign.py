"""The embedding, final norm and output layer of families whose layers jspec does not run."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from jspec.common.errors import require
from jspec.models.layers import Embedding, LayerConfig
from jspec.models.model import Model
from jspec.models.rope import Rope
from jspec.models.weights import Stored

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Ending:
    """How a family turns its last layer's output into logits."""

    eps_key: str = "rms_norm_eps"
    centres: bool = False  # Its norm subtracts the mean, as LayerNorm does.
    has_bias: bool = False
    offset: float = 0.0  # Added to the norm's weight.
    scale: Callable[[Config], float] = lambda _: 1.0  # Of the logits.
    is_capped: bool = False  # Whether it obeys final_logit_softcapping.


def _each(names: str, ending: Ending) -> dict[str, Ending]:
    return dict.fromkeys(names.split(), ending)


# By model_type. A test compares each with transformers. Those that jspec runs are for the options that it does not.
ENDINGS = {
    **_each("llama mistral ministral ministral3 mixtral qwen2 qwen2_moe qwen3 qwen3_moe smollm3 phi3", Ending()),
    **_each("deepseek_v2 deepseek_v3 deepseek_v32 glm4 glm4_moe glm4_moe_lite glm_moe_dsa minimax_m2", Ending()),
    **_each("llama4 llama4_text olmo2 olmo3 olmoe exaone4 seed_oss apertus ernie4_5 hunyuan_v1_dense jamba", Ending()),
    **_each("gemma qwen3_next", Ending(offset=1)),
    **_each("gemma2 gemma3 gemma3_text", Ending(offset=1, is_capped=True)),
    **_each("gemma4 gemma4_text gemma4_unified gemma4_unified_text", Ending(is_capped=True)),
    **_each("granite granitemoehybrid", Ending(scale=lambda config: 1 / config["logits_scaling"])),
    **_each("cohere cohere2", Ending("layer_norm_eps", centres=True, scale=lambda config: config["logit_scale"])),
    **_each("gpt_neox stablelm", Ending("layer_norm_eps", centres=True, has_bias=True)),
    "starcoder2": Ending("norm_epsilon", centres=True, has_bias=True),
    "nemotron": Ending("norm_eps", centres=True, has_bias=True, offset=1),
    "nemotron_h": Ending("layer_norm_epsilon"),
    "falcon_h1": Ending(scale=lambda config: config["lm_head_multiplier"]),
    "lfm2": Ending("norm_eps"),
}
_WRAPPERS = re.compile(r"^((model|language_model|backbone|gpt_neox)\.)+")
_MODULES = {
    **dict.fromkeys(("embed_tokens", "embed_in", "wte", "embeddings", "embedding"), "embed_tokens"),
    **dict.fromkeys(("norm", "norm_f", "ln_f", "final_layernorm", "final_layer_norm", "embedding_norm"), "norm"),
    **dict.fromkeys(("lm_head", "embed_out"), "lm_head"),
}


def own_module(name: str) -> str | None:
    """jspec's name for a module of transformers' model, if it is the embedding, the final norm or the output layer."""
    return _MODULES.get(name)


class FinalNorm(nnx.Module):
    """It applies the logits' scale too, since heads take logits to be the last state times the output rows."""

    def __init__(self, ending: Ending, config: Config):
        self.weight = nnx.Param(jnp.ones(config["hidden_size"]))
        self.bias = nnx.Param(jnp.zeros(config["hidden_size"])) if ending.has_bias else None
        self.eps, self.scale = config[ending.eps_key], ending.scale(config)
        self.centres, self.offset = ending.centres, ending.offset

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide = wide - wide.mean(axis=-1, keepdims=True) if self.centres else wide
        normed = self.gain() * wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (normed if self.bias is None else normed + self.scale * self.bias[...]).astype(x.dtype)

    def gain(self) -> Array:
        return self.scale * (self.offset + self.weight[...].astype(jnp.float32))


class Foreign(Model):
    """Only a `Checkpoint` builds one. Its `layer_config` is that of a Llama layer of the same sizes, for heads."""

    split_outputs = ("lm_head",)

    def __init__(self, config: Config, rngs: nnx.Rngs):
        ending, size, vocabulary = ENDINGS[config["model_type"]], config["hidden_size"], config["vocab_size"]
        self.model_type, self.max_positions = config["model_type"], config["max_position_embeddings"]
        self.layer_config = _llama_sizes(config, config[ending.eps_key])
        self.logit_cap = config.get("final_logit_softcapping") if ending.is_capped else None
        self.embed_tokens, self.norm = Embedding.random(vocabulary, size, rngs), FinalNorm(ending, config)
        self.lm_head = None if config.get("tie_word_embeddings") else Embedding.random(vocabulary, size, rngs)
        count = config.get("num_hidden_layers") or len(config.get("layers_block_type", ()))
        require(count, "config.json has no num_hidden_layers.")
        self.layers = nnx.List([None] * count)

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        module, _, rest = _WRAPPERS.sub("", name).partition(".")
        return (f"{ours}.{rest}", tensor) if (ours := own_module(module)) else None

    def architecture(self) -> dict[str, Any]:
        ending = {"family": self.model_type, "output_scale": self.norm.scale, "logit_cap": self.logit_cap}
        return super().architecture() | ending


def _llama_sizes(config: Config, norm_eps: float) -> LayerConfig:
    size, heads, inner = config["hidden_size"], config["num_attention_heads"], config.get("intermediate_size")
    # Latent attention's heads are no guide to an ordinary layer's.
    head_size = size // heads if config.get("kv_lora_rank") else config.get("head_dim") or size // heads
    rope: Any = config.get("rope_parameters") or {}
    theta = rope.get("full_attention", rope).get("rope_theta") or Rope.theta
    inner = inner if isinstance(inner, int) else 4 * size
    return LayerConfig(size, inner, heads, config.get("num_key_value_heads") or heads, head_size, Rope(theta), norm_eps)
