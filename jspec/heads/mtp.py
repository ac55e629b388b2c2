"""A multi-token-prediction layer (DeepSeek-AI, 2024, arXiv:2412.19437): one more layer of the target's own kind."""

import re
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jspec.cache.attention import Attend
from jspec.cache.spec import StateSpec
from jspec.common.console import warn
from jspec.common.errors import require
from jspec.common.half_width import stored
from jspec.common.sharding import place
from jspec.core.protocols import FINAL_TAP
from jspec.heads.head import Head
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.layers import DecoderLayer, Linear
from jspec.models.mtp_layout import Convention
from jspec.models.origin import Origin
from jspec.models.outline import Outline
from jspec.models.parts import norm_for
from jspec.models.plans import LayerPlan
from jspec.models.quantisation import widened
from jspec.models.weights import Stored, fill, named_variables
from jspec.storage.files import read_json


@dataclass(frozen=True)
class MtpConfig:
    convention: Convention = "sglang"
    """The server to follow where they differ. For MiMo, vllm reads the target's state before its final norm. For
    GLM and DeepSeek, it puts 0 in place of the first embedding."""


class Mtp(Head):
    """It shares the target's embedding and all its output rows, and every level of a tree reuses its one layer."""

    drafter_name = "mtp"

    def __init__(self, config: MtpConfig, target: Outline, rngs: nnx.Rngs):
        super().__init__(target, vocabulary=None)
        layout, size, self.config = target.mtp, target.hidden_size, config
        plan = target.next_plan or LayerPlan(target.layer_config)
        self.taps = (len(target.layers),) if layout and config.convention in layout.before_norm else (FINAL_TAP,)
        self.hidden_first = bool(layout and layout.hidden_first)
        self.zero_first = bool(layout and config.convention in layout.zero_first)
        self.embedding_norm, self.hidden_norm, self.norm = (norm_for(plan) for _ in range(3))
        self.fc, self.layer = Linear(2 * size, size, rngs), DecoderLayer(plan, 0, rngs)
        # A new one starts as EAGLE-3 does: the state passes through, into a scaled-down copy of the final norm.
        self.fc.weight[...] = 0.3 * self.fc.weight[...] + jnp.eye(size, 2 * size, 0 if self.hidden_first else size)
        self.norm.weight[...] += 0.3 * target.final_gain - self.norm.gain()

    def take_weights_from(self, target: Outline) -> bool:
        tensors = tensors_in_checkpoint(target)
        if not tensors or target.mtp is None:
            return False
        config, name = read_json(target.origin.folder / "config.json"), f"The MTP layer of {target.origin.name}"
        if (count := config.get("text_config", config).get(target.mtp.count_key) or 1) > 1:
            warn(f"{target.origin.name} has {count} MTP layers. Only the first is used, at every depth.")
        own = {
            ours: tensor
            for theirs, tensor in widened(tensors, config, name).items()
            if (ours := target.mtp.own_name(theirs))
        }
        variables = {
            key: one for key, one in named_variables(self).items() if not key.startswith(("embed_tokens.", "lm_head."))
        }

        def to_device(key: str, array: Any) -> Array:
            return place(array, target.mesh, *target.mesh_axes(key))

        fill(variables, stacked(own, name), target.dtype, name, to_device)
        return True

    def _cache_entry(self, layer: int, spec: StateSpec) -> Any:
        return self.layer.mixer.new_entry(spec, self.dtype)

    def fuse(self, features: Array) -> Array:
        return features

    def __call__(self, tokens: Array, hidden: Array, positions: Array, attend: Attend) -> Array:
        embedded = self.embed_tokens(tokens)
        embedded = jnp.where(positions[..., None] == 0, 0, embedded) if self.zero_first else embedded
        both = [self.embedding_norm(embedded), self.hidden_norm(hidden)]
        joined = self.fc(jnp.concatenate(both[::-1] if self.hidden_first else both, axis=-1))
        return self.norm(self.layer(joined, positions, attend))


def tensors_in_checkpoint(target: Outline) -> dict[str, Stored]:
    """The first MTP layer's tensors, as the target's checkpoint names and stores them. No other shard is fetched."""
    layout, origin = target.mtp, target.origin
    if layout is None or origin.folder == Origin.folder:  # The second is a model that was made in memory.
        return {}
    later_layer = re.compile(re.escape(layout.prefix) + r"layers\.[1-9]")

    def is_wanted(name: str) -> bool:
        return name.startswith(layout.prefix) and not later_layer.match(name)

    return hub.fetch_tensors(origin.name, origin.folder, origin.revision, is_wanted)


def load_own_mtp(config: MtpConfig, target: Outline) -> Mtp:
    # Built from shapes, since random experts would take gigabytes.
    head = nnx.eval_shape(lambda: Mtp(config, target, nnx.Rngs(0)))
    head.embed_tokens.weight.set_value(stored(target.embed_tokens.weight))
    head.lm_head.weight.set_value(stored(target.output_head.weight))
    require(
        head.take_weights_from(target),
        f"{target.origin.name} has no MTP layers{' among its tensors' if target.mtp else ''}. "
        "Train some with `jspec train --arch mtp`, and name them with --draft.",
    )
    return head
