"""Qwen3 with experts."""

from dataclasses import replace

from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan


class Qwen3Moe(PlannedModel):
    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        sizes = replace(LayerConfig.from_json(config), qk_norm=True)
        count = config.get("num_local_experts", config.get("num_experts"))
        if not count or index in config["mlp_only_layers"] or (index + 1) % config["decoder_sparse_step"]:
            return LayerPlan(sizes)
        experts = ExpertPlan(
            count, config["num_experts_per_tok"], config["moe_intermediate_size"], renormalise=config["norm_topk_prob"]
        )
        return LayerPlan(sizes, experts=experts)
