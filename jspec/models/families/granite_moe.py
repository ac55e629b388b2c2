"""Granite 3 with experts, which scales its embedding, scores, residuals and logits by constants."""

from typing import Any, ClassVar

from flax import nnx
from jaxtyping import Array

from jspec.models.parts import RMSNorm
from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan


class _ScaledNorm(RMSNorm):
    """The logits' scale is applied here, since heads take logits to be the last state times the output rows."""

    def __init__(self, size: int, eps: float, scale: float):
        super().__init__(size, eps)
        self.scale = scale

    def __call__(self, x: Array) -> Array:
        return super().__call__(x) * self.scale

    def gain(self) -> Array:
        return super().gain() * self.scale


class GraniteMoe(PlannedModel):
    renamed: ClassVar = {
        "block_sparse_moe.": "mlp.",
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer.": "gate.",
        "router.": "gate.",
    }

    def __init__(self, config: Config, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        self.input_scale = config["embedding_multiplier"]
        self.norm = _ScaledNorm(self.hidden_size, self.layer_config.norm_eps, 1 / config["logits_scaling"])

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        return LayerPlan(
            LayerConfig.from_json(config),
            experts=ExpertPlan(config["num_local_experts"], config["num_experts_per_tok"], config["intermediate_size"]),
            score_scale=config["attention_multiplier"],
            residual_scale=config["residual_multiplier"],
        )

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"output_scale": self.norm.scale}
