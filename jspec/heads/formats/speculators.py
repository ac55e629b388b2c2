"""The layout of the speculators library, which vLLM loads."""

import re
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.heads.formats.shared import (
    NORM_FLAGS,
    TAPS_KEY,
    Config,
    Export,
    HeadDescription,
    HeadFiles,
    eagle3_obstacles,
    head_tensors,
    llama_config,
    read_eagle3,
)
from jspec.heads.head import Head
from jspec.models.model import Model

READERS = "speculators and vLLM"


def recognises(config: Config) -> bool:
    return "speculators_model_type" in config


def read(files: HeadFiles) -> HeadDescription:
    kind = files.config["speculators_model_type"]
    require(kind == "eagle3", f"{files.folder} is a speculators model of type {kind!r}. Only 'eagle3' is supported.")
    return read_eagle3(files, files.config.get(TAPS_KEY))


def obstacles(head: Head, target: Model) -> dict[str, Any]:
    return {
        "attention bias": head.layer_config.qkv_bias != head.layer_config.output_bias,
        "windows of several sizes": len({*head.windows} - {0}) > 1,
    } | eagle3_obstacles(head, NORM_FLAGS, range(len(target.layers) + 1))


def write(head: Any, target: Model) -> Export:
    tensors = {_numbered_layer(name): tensor for name, tensor in head_tensors(head).items()}
    # Under transformers 5, speculators can leave a missing embedding uninitialised.
    tensors["embed_tokens.weight"] = np.asarray(head.embed_tokens.weight[...])
    layer = {key: value for key, value in llama_config(head).items() if key != "target_hidden_size"}
    if len(head.taps) != 3:
        layer["num_aux_hidden_states"] = len(head.taps)  # vLLM sizes fc by this.
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    verifier = {
        "name_or_path": target.origin.name.partition("@")[0],
        "architectures": list(target.origin.architectures),
    }
    config = {
        "draft_vocab_size": layer.pop("draft_vocab_size"),
        "target_hidden_size": target.hidden_size,
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": verifier,
        },
        "transformer_layer_config": layer,
        TAPS_KEY: list(head.taps),
        **{flag: getattr(head.config, flag) for flag in NORM_FLAGS},
    }
    return config, tensors


def _numbered_layer(name: str) -> str:
    name = re.sub(r"^later_layers\.(\d+)", lambda found: f"layers.{int(found[1]) + 1}", name)
    return name.replace("midlayer.", "layers.0.")
