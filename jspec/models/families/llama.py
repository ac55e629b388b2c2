"""Llama, and the families that differ from it only in options: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

from flax import nnx

from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import LayerConfig, LayerPlan

_VARIANTS: dict[str, dict[str, Any]] = {"qwen2": {"qkv_bias": True, "output_bias": False}, "qwen3": {"qk_norm": True}}


class Llama(PlannedModel):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        is_llama = config.get("model_type", "llama") == "llama"  # Some of its configs have a window that nothing reads.
        super().__init__({**config, "sliding_window": None} if is_llama else config, rngs)

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        return LayerPlan(replace(LayerConfig.from_json(config), **_VARIANTS.get(config.get("model_type", "llama"), {})))
