"""Gemma 4's text model: two head sizes, last layers that share keys and values, and an input for each layer."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jspec.common.errors import require
from jspec.models.gemma4_layer import NORM_NAMES, AttentionPlan, Gemma4Layer, Gemma4Plan
from jspec.models.parts import Embedding, Linear, RMSNorm
from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan
from jspec.models.rope import Rope
from jspec.models.weights import Stored

_KEYS_OR_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_")
_NOT_TEXT = "vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder."


class _PerLayerInputs(nnx.Module):
    def __init__(self, config: Config, size: int, rngs: nnx.Rngs):
        width = config["num_hidden_layers"] * size
        self.table = Embedding.random(config["vocab_size_per_layer_input"], width, rngs)
        self.projection = Linear(config["hidden_size"], width, rngs)
        self.norm = RMSNorm(size, config["rms_norm_eps"])

    def __call__(self, tokens: Array, embedded: Array) -> Array:
        """[B, T, L, P]."""
        shape = *tokens.shape, -1, (size := self.norm.weight.shape[0])
        projected = self.projection(embedded).reshape(shape) * embedded.shape[-1] ** -0.5
        return (self.norm(projected) + self.table(tokens).reshape(shape) * size**0.5) * 2**-0.5


class Gemma4(PlannedModel):
    layer_class = Gemma4Layer
    fixed: ClassVar = {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None}
    # The per-layer table can be half of the weights. As part of a layer, it stays on the disk until layers are run.
    renamed: ClassVar = NORM_NAMES | {
        ".router.proj.": ".moe.gate.",
        ".router.": ".moe.gate.",
        ".experts.": ".moe.experts.",
        "embed_tokens_per_layer.": "layers.0.inputs.table.",
        "per_layer_model_projection.": "layers.0.inputs.projection.",
        "per_layer_projection_norm.": "layers.0.inputs.norm.",
    }
    unused = (*_NOT_TEXT, *(f"model.{name}" for name in _NOT_TEXT))

    def __init__(self, config: Config, rngs: nnx.Rngs):
        require(
            config.get("use_bidirectional_attention") != "all",
            "The config sets use_bidirectional_attention to 'all', which jspec does not support.",
        )
        super().__init__(config, rngs)
        self.input_scale, self.logit_cap = self.hidden_size**0.5, config.get("final_logit_softcapping")
        self.kinds = tuple(config["layer_types"])
        self.own_count = len(self.kinds) - (config.get("num_kv_shared_layers") or 0)
        if size := config.get("hidden_size_per_layer_input"):
            self.layers[0].inputs = _PerLayerInputs(config, size, rngs)

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        if index == config["num_hidden_layers"]:  # Heads get the smaller head size, with RoPE on all of it.
            sizes = LayerConfig.from_json({**config, "rope_parameters": None})
            return LayerPlan(replace(sizes, rope=Rope(float(config["rope_parameters"][kind]["rope_theta"]))))
        sizes, reads, experts = layer_sizes(config, index), None, None
        if index >= (own_count := config["num_hidden_layers"] - (config.get("num_kv_shared_layers") or 0)):
            reads = last_of_each(config["layer_types"][: max(own_count, 0)]).get(kind)
            require(reads is not None, f"num_kv_shared_layers leaves no {kind} layer with keys and values of its own.")
            sizes = replace(sizes, mlp_size=sizes.mlp_size * (2 if config.get("use_double_wide_mlp") else 1))
        if config.get("enable_moe_block"):
            numbers = [config.get(key) for key in ("num_experts", "top_k_experts", "moe_intermediate_size")]
            require(all(numbers), "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
            experts = ExpertPlan(*numbers, gelu=True)  # type: ignore[arg-type, misc]
        mixer = AttentionPlan(reads, kind == "full_attention" and bool(config.get("attention_k_eq_v")))
        input_size = config.get("hidden_size_per_layer_input") or 0
        return Gemma4Plan(sizes, mixer=mixer, side_experts=experts, input_size=input_size)

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        found = _KEYS_OR_VALUES.search(name)  # Published checkpoints store them for layers that never use them.
        return None if found and self.own_count <= int(found[1]) < len(self.kinds) else super().adopt(name, tensor)

    def _inputs_by_layer(self, tokens: Array, embedded: Array) -> list[tuple[Array, ...]]:
        if not hasattr(self.layers[0], "inputs"):
            return super()._inputs_by_layer(tokens, embedded)
        return [(one,) for one in jnp.unstack(self.layers[0].inputs(tokens, embedded), axis=2)]

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"logit_cap": self.logit_cap}


def last_of_each(kinds: Any) -> dict[str, int]:
    return {kind: index for index, kind in enumerate(kinds)}


def layer_sizes(config: Config, index: int) -> LayerConfig:
    """Published configs give a full layer's sizes in flat keys, and transformers saves them in per_layer_config."""
    kind, own = config["layer_types"][index], {}
    if config.get("per_layer_config") is not None:
        own = {int(key): value for key, value in config["per_layer_config"].items()}.get(index, {})
        unknown = sorted(own.keys() - {"head_dim", "num_key_value_heads"})
        require(not unknown, f"per_layer_config sets {', '.join(unknown)}, which jspec does not support.")
    elif kind == "full_attention":
        own = {"head_dim": config.get("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
    return replace(
        LayerConfig.from_json({**config, **own, "rope_parameters": config["rope_parameters"][kind]}), qk_norm=True
    )
