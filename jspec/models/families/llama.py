"""Llama, and the families that differ from it only in options: Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flax import nnx

from jspec.models.layers import DecoderLayer, Embedding, LayerConfig, RMSNorm
from jspec.models.model import Model
from jspec.models.weights import Stored

_VARIANTS: dict[str, dict[str, Any]] = {"qwen2": {"qkv_bias": True, "output_bias": False}, "qwen3": {"qk_norm": True}}


class Llama(Model):
    split_outputs = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")
    split_inputs = ("o_proj", "down_proj")

    def __init__(self, config: Mapping[str, Any], rngs: nnx.Rngs):
        layer = replace(LayerConfig.from_json(config), **_VARIANTS.get(config.get("model_type", "llama"), {}))
        self.layer_config = layer
        self.max_positions = config["max_position_embeddings"]
        self.embed_tokens = Embedding.random(config["vocab_size"], layer.hidden_size, rngs)
        self.layers = nnx.List([DecoderLayer(layer, index, rngs) for index in range(config["num_hidden_layers"])])
        self.norm = RMSNorm(layer.hidden_size, layer.norm_eps)
        tied = config.get("tie_word_embeddings")
        self.lm_head = None if tied else Embedding.random(config["vocab_size"], layer.hidden_size, rngs)

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        if name.endswith("rotary_emb.inv_freq"):
            return None
        return name.removeprefix("model."), tensor
