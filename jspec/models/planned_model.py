"""A model whose layers follow `LayerPlan`s. A family of it says what they are, and what its tensors are called."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx

from jspec.common.errors import require
from jspec.models.layers import DecoderLayer
from jspec.models.model import Model
from jspec.models.parts import Embedding, norm_for
from jspec.models.plans import LayerConfig, LayerPlan
from jspec.models.weights import Stored, stored_names
from jspec.storage.identity import options_of

Config = Mapping[str, Any]


class PlannedModel(Model):
    """A model of `DecoderLayer`s. A family subclasses it, and defines `plan`.

    Args:
        config: The family's Hugging Face config.
        rngs: For random weights.
    """

    split_outputs: tuple[str, ...] = (
        "q_proj",
        "k_proj",
        "v_proj",
        "gate_proj",
        "up_proj",
        "lm_head",
        "experts",
        "in_proj_qkv",
        "in_proj_z",
    )
    split_inputs = ("o_proj", "down_proj", "out_proj")
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    """What the config's `layer_types` may hold."""
    fixed: ClassVar[Config] = {}
    """Keys of the config that would change the mathematics, each with the one value that is supported."""
    renamed: ClassVar[Mapping[str, str]] = {}
    """Parts of tensors' names: the checkpoint's, and the attribute that each stands for."""
    unused: ClassVar[tuple[str, ...]] = ()  # How the names of tensors that play no part in text begin.
    rotates_part: ClassVar[bool] = False  # Whether it reads partial_rotary_factor. In transformers, most do not.
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer
    """What each plan is given to. A subclass can add parts that no plan describes."""
    input_scale: float = 1.0
    """What the embedding is multiplied by."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        for key, value in self.fixed.items():
            given = config.get(key, value)
            require(given in (value, None), f"The config sets {key} to {given!r}, which jspec does not support.")
        count, kinds = config["num_hidden_layers"], config.get("layer_types")
        kinds = kinds or ["sliding_attention" if config.get("sliding_window") else "full_attention"] * count
        require(len(kinds) == count, f"layer_types has {len(kinds)} entries, but there are {count} layers.")
        for kind in kinds:
            require(kind in self.layer_types, f"The layer type {kind!r} is not one of {', '.join(self.layer_types)}.")
        self.max_positions = config["max_position_embeddings"]
        window = config.get("sliding_window") or 0
        window *= window < self.max_positions
        self.plans = tuple(
            replace(self.plan(config, index, kind), window=window * (kind == "sliding_attention"))
            for index, kind in enumerate(kinds)
        )
        self.next_plan = self.plan(config, count, "full_attention")
        self.layer_config = sizes = self.next_plan.sizes
        require(self.rotates_part or sizes.rope.fraction == 1, "This family does not support partial_rotary_factor.")
        self.embed_tokens = Embedding.random(config["vocab_size"], sizes.hidden_size, rngs)
        self.layers = nnx.List(
            [self.layer_class(plan, index, rngs, fused=True) for index, plan in enumerate(self.plans)]
        )
        self.norm = norm_for(self.next_plan)
        tied = config.get("tie_word_embeddings")
        self.lm_head = None if tied else Embedding.random(config["vocab_size"], sizes.hidden_size, rngs)

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        """From `config`, the plan of layer `index`, whose layer type is `kind`. Its window is added afterwards.

        It is also asked for a "full_attention" layer just past the last. Heads take their sizes from that one.
        """
        return LayerPlan(LayerConfig.from_json(config))

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        is_mtp = self.mtp is not None and re.match(self.mtp.everything, name)
        if is_mtp or name.endswith("rotary_emb.inv_freq") or name.startswith(self.unused):
            return None
        name = re.sub(r"^((model|language_model)\.)+", "", name)
        for theirs, ours in self.renamed.items():
            name = name.replace(theirs, ours)
        return name, tensor

    def mesh_axes(self, name: str) -> tuple[str | None, ...]:
        part = stored_names(name)[0]  # A fused variable is split as its parts are, behind the axis that stacks them.
        return super().mesh_axes(name) if part == name else (None, *super().mesh_axes(part))

    def embed(self, tokens: Any, positions: Any) -> Any:
        rows = self.embed_tokens(tokens)
        return rows if self.input_scale == 1 else rows * jnp.asarray(self.input_scale, rows.dtype)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(plan.window for plan in self.plans) if any(plan.window for plan in self.plans) else ()

    def architecture(self) -> dict[str, Any]:
        plans = list(dict.fromkeys(self.plans))
        layers: dict[str, Any] = {f"plan {place}": _described(plan) for place, plan in enumerate(plans)}
        layers |= {"order": [plans.index(plan) for plan in self.plans], "input_scale": self.input_scale}
        is_llama = all(plan.is_llama and plan.sizes == self.layer_config for plan in plans)
        return super().architecture() | {"windows": self.windows, "layer_plans": None if is_llama else layers}


def _described(plan: LayerPlan) -> dict[str, Any]:
    """Identities store the mixer under the key "recurrent"."""
    return {"recurrent" if key == "mixer" else key: value for key, value in options_of(plan).items()}
