"""Gemma 4's assistants, as transformers stores them and as vLLM and SGLang read them."""

import re
from functools import partial
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.heads.assistant import gemma4_of, layers_read
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import FULL, SLIDING, Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import Export, head_tensors
from jspec.models.config import complete_config
from jspec.models.families.gemma4 import layer_sizes
from jspec.models.gemma4_layer import NORM_NAMES
from jspec.models.outline import Outline
from jspec.storage.files import read_json

READERS = "transformers, vLLM and SGLang"
LACKS = {"assistant": "reduced vocabulary, last layer that slides"}  # transformers would make that layer full.
ARCHITECTURES = {
    "gemma4_assistant": "Gemma4AssistantForCausalLM",
    "gemma4_unified_assistant": "Gemma4UnifiedAssistantForCausalLM",
}
_OWN = Keys(
    "backbone_hidden_size use_ordered_embeddings num_centroids centroid_intermediate_top_k", "*_token_id *_token_index"
)
_TEXT = Keys(
    "global_head_dim num_global_key_value_heads attention_k_eq_v per_layer_config",
    "num_kv_shared_layers use_bidirectional_attention",  # No layer has keys of its own, and no guess sees another.
    {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_size_per_layer_input": (0,),
        "vocab_size_per_layer_input": (0,),
        "use_double_wide_mlp": (False,),
    },
)
_ROWS, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_CLUSTERS = "masked_embedding."


def recognises(config: Config) -> bool:
    return config.get("model_type") in ARCHITECTURES


def read(files: HeadFiles) -> HeadDescription:
    config = files.config
    for key in ("text_config", "backbone_hidden_size"):
        require(config.get(key), f"The config.json of {files.folder} has no {key}.")
    files.require_known(_OWN, text_config=_TEXT)
    text = complete_config({"model_type": _text_type(config["model_type"]), **files.layer_json}, str(files.folder))
    for key in ("enable_moe_block", "attention_bias"):
        require(not text.get(key), f"{files.folder} is a variant that jspec does not have: it uses {key}.")
    generation, sizes = files.folder / "generation_config.json", layer_sizes(text, 0)
    options = {
        "hidden_size": sizes.hidden_size,
        "mlp_size": sizes.mlp_size,
        "heads": sizes.heads,
        "layer_types": text["layer_types"],
        "clusters": config.get("num_centroids", 2048) if config.get("use_ordered_embeddings") else 0,
        "top_clusters": config.get("centroid_intermediate_top_k", 32),
        "norm_eps": sizes.norm_eps,
        "banned": (read_json(generation) if generation.exists() else config).get("suppress_tokens") or [],
    }
    # The embedding is never an input, so it serves only as tied output rows.
    is_tied = config.get("tie_word_embeddings", True) and _EMBEDDING in files.shapes
    unused = re.compile(rf"{_ROWS if is_tied else _EMBEDDING}|.*\.self_attn\.[kv]_")
    names = {name: _own_name(name) for name in files.names if not unused.match(name)}
    return HeadDescription("assistant", options, sizes, names, check_target=partial(_check_target, config, text))


def _own_name(name: str) -> str:
    for theirs, ours in NORM_NAMES.items():
        name = name.replace(theirs, ours)
    return _ROWS if name == _EMBEDDING else name.removeprefix("model.").removeprefix(_CLUSTERS)


def _stored_name(name: str) -> str:
    for theirs, ours in reversed(NORM_NAMES.items()):
        name = name.replace(ours, theirs)
    if name.startswith(("centroids.", "token_ordering")):
        return _CLUSTERS + name
    return _EMBEDDING if name == _ROWS else f"model.{name}" if name.startswith(("layers.", "norm.")) else name


def _text_type(model_type: str) -> str:
    return model_type.replace("assistant", "text")


def _check_target(config: Config, text: Config, target: Outline, name: Any) -> None:
    """An assistant's config repeats the shape of the layers that it attends to."""
    who = f"The assistant {name}"
    model = gemma4_of(target, who)
    pairs: dict[str, tuple[Any, Any]] = {
        "hidden size": (config["backbone_hidden_size"], target.hidden_size),
        "vocabulary": (text["vocab_size"], target.vocab_size),
    }
    for index, source in enumerate(layers_read(model, text["layer_types"], who)):
        own, theirs, kind = layer_sizes(text, index), model.plans[source], text["layer_types"][index]
        window = text["sliding_window"] * (kind == SLIDING)
        pairs |= {
            f"{kind} head size": (own.head_size, theirs.sizes.head_size),
            f"{kind} KV heads": (own.kv_heads, theirs.sizes.kv_heads),
            f"{kind} RoPE": (own.rope, theirs.sizes.rope),
            f"{kind} window": (window * (window < target.max_positions), theirs.window),
        }
    for what, (wanted, found) in pairs.items():
        require(
            wanted == found,
            f"{who} is for a Gemma 4 with {what} {wanted}, but {target.origin.name} has {found}. "
            "Use the target it was trained for.",
        )


def write(head: Any, target: Outline) -> Export:
    options, theirs = head.config, complete_config(read_json(target.origin.folder / "config.json"), target.origin.name)
    model_type = "gemma4_unified_assistant" if "unified" in theirs["model_type"] else "gemma4_assistant"
    sizes = {kind: layer_sizes(theirs, index) for index, kind in enumerate(theirs["layer_types"])}
    full, sliding = sizes[FULL], sizes.get(SLIDING, sizes[FULL])
    text = {
        **{key: theirs[key] for key in ("vocab_size", "max_position_embeddings", "sliding_window", "rope_parameters")},
        "model_type": _text_type(model_type),
        "hidden_size": options.hidden_size,
        "intermediate_size": options.mlp_size,
        "num_attention_heads": options.heads or full.heads,
        "num_hidden_layers": len(options.layer_types),
        "num_kv_shared_layers": len(options.layer_types),
        "layer_types": list(options.layer_types),
        "rms_norm_eps": options.norm_eps,
        "head_dim": sliding.head_size,
        "num_key_value_heads": sliding.kv_heads,
        "global_head_dim": full.head_size,
        "num_global_key_value_heads": full.kv_heads,
        "attention_k_eq_v": full.kv_heads != sliding.kv_heads or bool(theirs.get("attention_k_eq_v")),
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "pad_token_id": theirs.get("pad_token_id"),
    }
    config = {
        "architectures": [ARCHITECTURES[model_type]],
        "model_type": model_type,
        "text_config": text,
        "backbone_hidden_size": target.hidden_size,
        "use_ordered_embeddings": bool(options.clusters),
        "tie_word_embeddings": True,
    }
    tensors = head_tensors(head)
    if options.clusters:
        config |= {"num_centroids": options.clusters, "centroid_intermediate_top_k": options.top_clusters}
        tensors["token_ordering"] = tensors["token_ordering"].astype(np.int64)
    if options.banned:
        config["suppress_tokens"] = list(options.banned)
    return config, {_stored_name(name): tensor for name, tensor in tensors.items()}
