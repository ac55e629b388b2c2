"""Qwen3.5's text model, dense or with experts: three Gated DeltaNet layers to one of gated attention."""

from dataclasses import replace
from typing import ClassVar

from jspec.models.delta_net import DeltaPlan
from jspec.models.mtp_layout import MtpLayout
from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan


class Qwen35(PlannedModel):
    layer_types = ("full_attention", "linear_attention")
    fixed: ClassVar = {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "norm_topk_prob": True,
        "mlp_only_layers": [],
    }
    fixed |= {"mtp_use_dedicated_embeddings": False}
    rotates_part = True
    unused = ("model.visual.", "visual.")
    mtp = MtpLayout(
        "mtp_num_hidden_layers",
        everything=r"mtp\.",
        prefix="mtp.",
        names=("pre_fc_norm_embedding.", "pre_fc_norm_hidden.", "fc.", "norm.", "layers.0."),
    )

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        experts = mixer = None
        if "moe_intermediate_size" in config:
            experts = ExpertPlan(
                config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"],
                shared_size=config["shared_expert_intermediate_size"], shared_is_gated=True,
            )  # fmt: skip
            config = {"intermediate_size": experts.per_token * experts.size + experts.shared_size, **config}
        if kind == "linear_attention":
            keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
            mixer = DeltaPlan(*(config[f"linear_{key}"] for key in keys))
        sizes = replace(LayerConfig.from_json(config), qk_norm=True)
        return LayerPlan(sizes, experts=experts, mixer=mixer, offset_norms=True, gated_attention=True)
