"""SmolLM3: Llama, with no position embedding in every fourth layer."""

from dataclasses import replace

from jspec.common.errors import require
from jspec.models.planned_model import Config, PlannedModel
from jspec.models.plans import LayerConfig, LayerPlan
from jspec.models.rope import Rope


class SmolLM3(PlannedModel):
    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        count, rotates = (
            config["num_hidden_layers"],
            config["no_rope_layers"],
        )  # Despite its name, 1 is a layer with RoPE.
        require(len(rotates) >= count, f"no_rope_layers has {len(rotates)} entries, but there are {count} layers.")
        sizes = LayerConfig.from_json(config)
        return LayerPlan(sizes if index == count or rotates[index] else replace(sizes, rope=Rope(kind="none")))
