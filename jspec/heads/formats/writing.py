"""The config and the tensors that every format starts from when it writes a head."""

from typing import Any

import numpy as np
from flax import nnx

from jspec.heads.eagle import Eagle1, Eagle3
from jspec.heads.formats.reading import FULL, SLIDING
from jspec.heads.head import Borrowed, Head
from jspec.models.parts import separate_mlps
from jspec.models.weights import named_variables

Export = tuple[dict[str, Any], dict[str, np.ndarray]]


def llama_config(head: Head) -> dict[str, Any]:
    (hidden_size, vocab_size), layer = head.target_sizes, head.layer_config
    config = {
        "architectures": ["LlamaForCausalLM"],
        **layer.to_json(),
        "num_hidden_layers": head.cache_layers,
        "vocab_size": vocab_size,
        "max_position_embeddings": head.target_positions,
        "tie_word_embeddings": False,
    }
    if layer.qkv_bias and not layer.output_bias:
        config |= {"qkv_bias": True, "attention_bias": False}
    if any(head.windows):
        kinds = [SLIDING if window else FULL for window in head.windows]
        # Without the last key, transformers drops a Qwen3 layer's window.
        config |= {"layer_types": kinds, "sliding_window": max(head.windows), "use_sliding_window": True}
    if isinstance(head, Eagle1):
        return config | {"bias": head.config.bias}
    # If this key is present, EAGLE's own code does not copy the target's embedding.
    other_size = {} if hidden_size == layer.hidden_size else {"target_hidden_size": hidden_size}
    return config | {"draft_vocab_size": len(head.token_ids())} | other_size


def stored_variables(head: Head) -> dict[str, nnx.Variable]:
    variables = named_variables(separate_mlps(head)).items()
    return {name: value for name, value in variables if not isinstance(value, Borrowed) and name != "vocabulary"}


def head_tensors(head: Head, output_rows: bool = True, always_map: bool = False) -> dict[str, np.ndarray]:
    """`output_rows` adds those that an EAGLE-3 head borrows. `always_map` adds d2t for a full vocabulary too."""
    tensors = {name: np.asarray(variable[...]) for name, variable in stored_variables(head).items()}
    if output_rows and type(head) is Eagle3:
        tensors["lm_head.weight"] = np.asarray(head.lm_head.weight[...])
    if head.vocabulary is not None or always_map:
        ids = np.asarray(head.token_ids(), np.int64)
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(head.target_sizes[1]), ids)}
    return tensors
