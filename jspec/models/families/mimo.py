"""MiMo-7B: Qwen2, with an MTP layer."""

from typing import ClassVar

from jspec.models.families.llama import Llama
from jspec.models.mtp_layout import MtpLayout
from jspec.models.planned_model import Config
from jspec.models.plans import LayerPlan


class MiMo(Llama):
    fixed: ClassVar = {"use_mrope": False}
    mtp = MtpLayout(
        "num_nextn_predict_layers",
        everything=r"model\.mtp_layers\.",
        prefix="model.mtp_layers.0.",
        names=("token_layernorm.", "hidden_layernorm.", "input_proj.", "final_layernorm.", ""),
        hidden_first=True,
        before_norm=("vllm",),
        zero_first=("sglang", "vllm"),
    )

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        return super().plan({**config, "model_type": "qwen2"}, index, kind)
