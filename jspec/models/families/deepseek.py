"""DeepSeek-V3 and GLM-4.7-Flash: GLM-4.5's experts and MTP layer, with latent attention."""

from dataclasses import replace
from typing import ClassVar

from flax import nnx

from jspec.common.console import warn
from jspec.models.families.glm4_moe import Glm4Moe, expert_plan
from jspec.models.latent_attention import LatentPlan
from jspec.models.planned_model import Config
from jspec.models.plans import LayerConfig, LayerPlan
from jspec.models.rope import Rope
from jspec.models.weights import Stored

_INDEXER = ".self_attn.indexer."


class DeepSeek(Glm4Moe):
    fixed: ClassVar = {**Glm4Moe.fixed, "moe_layer_freq": 1, "mlp_bias": False}
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    split_outputs = (*Glm4Moe.split_outputs, "q_b_proj", "kv_b_proj")

    def plan(self, config: Config, index: int, kind: str) -> LayerPlan:
        latent = LatentPlan.from_json(config)
        # Heads of ordinary attention take these sizes, to which latent attention's are no guide.
        ordinary = {"head_dim": None, "num_key_value_heads": None, "attention_bias": False}
        sizes = LayerConfig.from_json({**config, **ordinary, "rope_parameters": None, "rope_scaling": None})
        kinds = config.get("mlp_layer_types") or ["dense"] * config["first_k_dense_replace"]
        is_dense = kinds[index : index + 1] == ["dense"]
        sizes = replace(sizes, rope=Rope(latent.rope.theta))
        return LayerPlan(sizes, mixer=latent, experts=None if is_dense else expert_plan(config))


class SparseDeepSeek(DeepSeek):
    """DeepSeek-V3.2 and GLM-5, whose indexer picks `index_topk` keys for each query. Up to that length it picks all."""

    layer_types = ("full_attention", "indexed_attention", "deepseek_sparse_attention")  # As in transformers 5.17.

    def __init__(self, config: Config, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        assert self.mtp is not None
        self.mtp = replace(self.mtp, unused=(_INDEXER,))
        if config["index_topk"] < self.max_positions:
            self.max_positions = config["index_topk"]
            warn(
                f"jspec runs this model's sparse attention only up to {self.max_positions:,} tokens (index_topk), "
                "where it equals dense attention. That is its limit here, and longer sequences are refused.",
                once=True,
            )

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        return None if _INDEXER in name else super().adopt(name, tensor)
