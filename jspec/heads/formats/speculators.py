"""The format of the speculators library, which vLLM loads."""

from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.heads.block import SCALARS, BlockHead
from jspec.heads.dflash2 import SIZES, DFlash2Config
from jspec.heads.formats import blocks, dflash, eagle3
from jspec.heads.formats.features import kind_of
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import TAPS_KEY, Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import Export, head_tensors, llama_config
from jspec.models.outline import Outline

READERS = "speculators and vLLM"
_BLOCK_LACKS = f"q/k/v bias, causal full layers, {', '.join(SCALARS)}"
LACKS = {
    "eagle3": "q/k/v bias, two norms before fc",
    "dflash": f"{_BLOCK_LACKS}, mix of sliding and full layers",  # vLLM would make them all causal.
    "dflash2": f"{_BLOCK_LACKS}, mix of sliding and full layers, reduced vocabulary",
    "dspark": _BLOCK_LACKS,
}
_KINDS = {"eagle3": "Eagle3DraftModel", **dflash.ARCHITECTURES}
_DEFAULTS: dict[str, Config] = {
    "dflash2": {"sliding_window_non_causal": True} | {key: getattr(DFlash2Config, key) for key in SIZES},
    "dspark": {"markov_rank": 256, "confidence_head_with_markov": True, "sample_from_anchor": True},
}
_BLOCK_TAPS_KEY = "aux_hidden_state_layer_ids"  # Numbered as jspec numbers taps.
_KEYS = Keys("speculators_model_type speculators_config", "speculators_version target_vocab_size inference_type")
_BLOCK_KEYS = blocks.KEYS | Keys(f"{_BLOCK_TAPS_KEY} sliding_window_non_causal")


def recognises(config: Config) -> bool:
    return "speculators_model_type" in config


def read(files: HeadFiles) -> HeadDescription:
    kind = files.config["speculators_model_type"]
    require(kind in _KINDS, f"{files.folder} is a speculators model of type {kind!r}. jspec reads {', '.join(_KINDS)}.")
    own_keys = {"eagle3": eagle3.KEYS, "dflash2": _BLOCK_KEYS | blocks.DFLASH2_KEYS}.get(kind, _BLOCK_KEYS)
    files.require_known(_KEYS | own_keys)
    if kind == "eagle3":
        return eagle3.read(files, files.config.get(TAPS_KEY))
    own: Config = {"block_size": 8, **_DEFAULTS.get(kind, {}), **files.config}
    require(own.get(_BLOCK_TAPS_KEY), f"The config.json of {files.folder} has no {_BLOCK_TAPS_KEY}.")
    causal = False if own.get("sliding_window_non_causal") else None
    shifted = bool(own.get("sample_from_anchor"))
    return blocks.read(files, own, own[_BLOCK_TAPS_KEY], shifted, files.windows, causal, kind == "dflash2")


def write(head: Any, target: Outline) -> Export:
    kind, own, tensors = _block(head) if isinstance(head, BlockHead) else _eagle3(head)
    # Under transformers 5, speculators can leave a missing embedding uninitialised.
    tensors["embed_tokens.weight"] = np.asarray(head.embed_tokens.weight[...])
    drafted = head.predicted_tokens or 3
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": drafted,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    verifier = {
        "name_or_path": target.origin.bare_name,
        "architectures": list(target.origin.architectures),
    }
    config = {
        "draft_vocab_size": len(head.token_ids()),
        "target_hidden_size": target.hidden_size,
        "architectures": [_KINDS[kind]],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": verifier,
        },
    }
    return config | own, tensors


def _eagle3(head: Any) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    layer = {
        key: value for key, value in llama_config(head).items() if key not in ("target_hidden_size", "draft_vocab_size")
    }
    if len(head.taps) != 3:
        layer["num_aux_hidden_states"] = len(head.taps)  # vLLM sizes fc by this.
    own = {"transformer_layer_config": layer, TAPS_KEY: list(head.taps)}
    tensors = {eagle3.stored_name(name, "layers.0"): tensor for name, tensor in head_tensors(head).items()}
    if np.array_equal(head.token_ids(), np.arange(head.target_sizes[1])):  # vLLM refuses a map of all the tokens.
        tensors = {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d")}
    return "eagle3", own | {flag: getattr(head.config, flag) for flag in eagle3.NORM_FLAGS}, tensors


def _block(head: BlockHead) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    own = {
        "transformer_layer_config": blocks.qwen3_config(head),
        _BLOCK_TAPS_KEY: list(head.taps),
        "block_size": head.config.block_size,
        "mask_token_id": head.config.mask_token,
        "sample_from_anchor": head.config.shifted,
        # With no window, speculators reads either value alike. vLLM takes false to make every layer causal.
        "sliding_window_non_causal": not any(map(head.is_causal, range(head.cache_layers))),
        **blocks.options_named(head, *SIZES),
    }
    tensors = head_tensors(head) | {"lm_head.weight": np.asarray(head.lm_head.weight[...])}
    kind = str(kind_of(head))
    return kind, own | (blocks.dspark_keys(head) if kind == "dspark" else {}), tensors
