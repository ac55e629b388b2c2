"""gpt-oss: experts with biases, attention sinks, and a short window in every other layer."""

from typing import ClassVar

import numpy as np

from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import ExpertPlan, LayerConfig, LayerPlan
from jspec.models.weights import Stored


class GptOss(PlannedModel):
    renamed: ClassVar = {"mlp.router.": "mlp.gate."}

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        # Older transformers fixes both in its model, and gives them no default in the config.
        clamp = config.get("swiglu_limit", 7.0), config.get("swiglu_alpha", 1.702)
        experts = ExpertPlan(
            config["num_local_experts"],
            config["num_experts_per_tok"],
            config["intermediate_size"],
            bias=True,
            clamp=clamp,
        )
        return LayerPlan(LayerConfig.from_json(config), experts=experts, sinks=True)

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # These are stored as [E, in, out].
            tensor = tensor.changed(lambda array: array.swapaxes(1, 2), (*tensor.shape[:1], *tensor.shape[:0:-1]))
        if "experts.gate_up_proj" in name:  # The gate's outputs are the even ones.
            tensor = tensor.changed(lambda array: np.concatenate([array[:, ::2], array[:, 1::2]], axis=1))
        return super().adopt(name, tensor)
