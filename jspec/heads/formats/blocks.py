"""What the formats of block heads have in common: a Qwen3 config, and the same tensors."""

from dataclasses import replace
from typing import Any

from jspec.common.errors import require
from jspec.heads.block import SCALARS, BlockHead
from jspec.heads.dflash2 import SIZES
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import FULL, SLIDING, Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import llama_config

# The tensors show whether there is a confidence head.
KEYS = Keys(
    "block_size mask_token_id sample_from_anchor markov_rank markov_head_type confidence_head_with_markov",
    "mask_token enable_confidence_head confidence_head_alpha *_anchors prefix_weight_base *loss* training_mode",
    dict.fromkeys(("input_embedding_scale", "output_multiplier", "attention_value_scale"), (1,))
    | dict.fromkeys(("final_logit_softcapping", "pure_draft_prefix_len", "shift_label", "attention_sink_bias"), (0,))
    | {"attention_mode": ("gqa", "mha"), "use_aux_hidden_state": (True,)},
)
DFLASH2_KEYS = Keys(" ".join(SIZES))
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # vLLM takes the mask token's embedding from it.
_TRAINING_ONLY = ("verifier_lm_head.weight", "verifier_norm.weight")


def read(
    files: HeadFiles, own: Config, taps: list[int], shifted: bool, windows: list[int], causal: bool | None,
    is_dflash2: bool,
) -> HeadDescription:  # fmt: skip
    """`own` holds the keys that only block heads have. `causal` is None where the config leaves it to each layer."""
    rank, markov_type = own.get("markov_rank") or 0, str(own.get("markov_head_type") or "vanilla").lower()
    variants = dict.fromkeys({*files.layer_types} - {FULL, SLIDING}, True) | {
        f"the projector {own.get('projector_type')!r}": own.get("projector_type") not in (None, "dspark"),
        f"a Markov head of type {markov_type!r}": bool(rank) and markov_type != "vanilla",
        MASK_EMBEDDING_FILE: (files.folder / MASK_EMBEDDING_FILE).exists(),
    }
    used = sorted(name for name, is_used in variants.items() if is_used)
    require(not used, f"{files.folder} is a variant that jspec does not have: it uses {', '.join(used)}.")
    for key in ("block_size", "mask_token_id", *(SIZES if is_dflash2 else ())):
        require(own.get(key) is not None, f"The config.json of {files.folder} has no {key}.")
    options = {
        "block_size": own["block_size"],
        "layers": files.layers,
        "taps": taps or None,
        "mask_token": own["mask_token_id"],
        "windows": windows if any(windows) else [],
        "causal": bool(causal),
        "shifted": shifted,
        "markov_rank": rank,
        "confidence": "confidence_head.proj.weight" in files.shapes,
        "confidence_with_markov": bool(own.get("confidence_head_with_markov")),
    }
    options |= {key: own[key] for key in SCALARS if own.get(key) not in (None, *KEYS.harmless_at[key])}
    if any(windows) and (causal is False or is_dflash2):
        options["causal_windows"] = causal is not False
    if is_dflash2:
        options |= {key: own[key] for key in SIZES}
    # The selector's tables are stored with or without that suffix.
    names = {key: key.replace("codebook.weight", "codebook") for key in files.names if key not in _TRAINING_ONLY}
    arch = "dflash2" if is_dflash2 else "dspark" if rank else "dflash"
    return HeadDescription(arch, options, replace(files.layer(), qk_norm=True), names)


def options_named(head: BlockHead, *names: str) -> dict[str, Any]:
    """Those of these options that the head has set."""
    return {name: value for name in names if (value := getattr(head.config, name, None)) is not None}


def qwen3_config(head: BlockHead) -> dict[str, Any]:
    config = llama_config(head)
    del config["draft_vocab_size"], config["architectures"]
    return {"layer_types": [FULL] * head.cache_layers, "use_sliding_window": False} | config


def dspark_keys(head: BlockHead) -> dict[str, Any]:
    config = head.config
    return {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence,
        "confidence_head_with_markov": config.confidence_with_markov and config.markov_rank > 0,
    }
