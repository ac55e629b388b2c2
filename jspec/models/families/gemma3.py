"""Gemma 3's text model: five sliding layers to one that sees everything, each kind with its own RoPE."""

from dataclasses import replace
from typing import ClassVar

from flax import nnx

from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import LayerConfig, LayerPlan


class Gemma3(PlannedModel):
    fixed: ClassVar = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }
    # Gemma's "post_attention" norm is of attention's output. Elsewhere that name is for the MLP's input.
    renamed: ClassVar = {
        "post_attention_layernorm": "attention_output_norm",
        "pre_feedforward_layernorm": "post_attention_layernorm",
        "post_feedforward_layernorm": "mlp_output_norm",
    }
    unused = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")

    def __init__(self, config: Config, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        self.input_scale = self.hidden_size**0.5

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        own = {**config, "hidden_act": "silu", "rope_parameters": config["rope_parameters"][kind]}
        sizes, scale = replace(LayerConfig.from_json(own), qk_norm=True), config["query_pre_attn_scalar"] ** -0.5
        return LayerPlan(sizes, offset_norms=True, output_norms=True, score_scale=scale, gelu=True)
