"""GLM-4.5: experts that are chosen by sigmoid scores, beside a shared one, and an MTP layer after the last."""

from dataclasses import replace
from typing import ClassVar

from flax import nnx

from jspec.models.mtp_layout import MtpLayout
from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan


class Glm4Moe(PlannedModel):
    fixed: ClassVar = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    rotates_part = True
    renamed: ClassVar = {".shared_experts.": ".shared_expert."}

    def __init__(self, config: Config, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        first = len(self.layers)
        numbers = range(
            first, first + max(1, config.get("num_nextn_predict_layers") or config.get("num_mtp_layers") or 0)
        )
        self.mtp = MtpLayout(
            "num_nextn_predict_layers",
            everything=rf"model\.layers\.({'|'.join(map(str, numbers))})\.",
            prefix=f"model.layers.{first}.",
            names=("enorm.", "hnorm.", "eh_proj.", "shared_head.norm.", ""),
            layer_names=tuple(self.renamed.items()),
            copies=("embed_tokens.weight", "shared_head.head.weight"),
            zero_first=("vllm",),
        )

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        sizes = replace(LayerConfig.from_json(config), qk_norm=config["use_qk_norm"], output_bias=False)
        return LayerPlan(sizes, experts=None if index < config["first_k_dense_replace"] else expert_plan(config))


def expert_plan(config: Config) -> ExpertPlan:
    size = config["moe_intermediate_size"]
    return ExpertPlan(
        config["n_routed_experts"], config["num_experts_per_tok"], size, "sigmoid", config["norm_topk_prob"],
        config["routed_scaling_factor"], config["n_group"] or 1, config["topk_group"] or 1,
        config["n_shared_experts"] * size,
    )  # fmt: skip
