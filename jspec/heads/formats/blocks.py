"""What the layouts of block heads have in common: a Qwen3 config, and the same tensors."""

from dataclasses import replace
from typing import Any

from jspec.common.errors import require
from jspec.heads.block import BlockHead
from jspec.heads.formats.shared import Config, HeadDescription, HeadFiles, llama_config
from jspec.heads.head import Head

# Parts of tensors' names, and keys of a config, that belong to variants which are not built.
_OTHER_TENSORS = {
    "_conv": "DFlash2's convolutions",
    "candidate_selector": "DFlash2's selector",
    "gru": "Domino's GRU",
    "experts": "experts",
}
_OTHER_KEYS = ("conv_kernel_size", "selector_rank", "pure_draft_prefix_len", "shift_label", "final_logit_softcapping")
_TRAINING_ONLY = ("verifier_lm_head.weight", "verifier_norm.weight")


def read_block(files: HeadFiles, own: Config, taps: list[int], shifted: bool, causal: bool | None) -> HeadDescription:
    """`own` holds the keys that only block heads have. `causal` is None where the config leaves it to each layer."""
    layer_json = files.layer_json
    window = layer_json.get("sliding_window") or 0
    kinds = layer_json.get("layer_types") or ()
    windows = [window * (kind == "sliding_attention") for kind in kinds]
    rank, markov_type = own.get("markov_rank") or 0, str(own.get("markov_head_type") or "vanilla").lower()
    variants = {name for part, name in _OTHER_TENSORS.items() if any(part in key for key in files.shapes)}
    variants |= {key for key in _OTHER_KEYS if own.get(key)} | {*kinds} - {"full_attention", "sliding_attention"}
    variants |= (
        {f"the projector {own['projector_type']!r}"} if own.get("projector_type") not in (None, "dspark") else set()
    )
    variants |= {f"a Markov head of type {markov_type!r}"} if rank and markov_type != "vanilla" else set()
    variants |= {"a sliding layer that is not causal"} if any(windows) and causal is False else set()
    require(
        not variants, f"{files.folder} is a variant that jspec does not have: it uses {', '.join(sorted(variants))}."
    )
    for key in ("block_size", "mask_token_id"):
        require(own.get(key) is not None, f"The config.json of {files.folder} has no {key}.")
    options = {
        "block_size": own["block_size"],
        "layers": layer_json.get("num_hidden_layers", 1),
        "taps": taps or None,
        "mask_token": own["mask_token_id"],
        "windows": windows if any(windows) else [],
        "causal": bool(causal),
        "shifted": shifted,
        "markov_rank": rank,
        "confidence": "confidence_head.proj.weight" in files.shapes,
        "confidence_with_markov": bool(own.get("confidence_head_with_markov")),
    }
    names = {key: name for key, name in files.names.items() if key not in _TRAINING_ONLY}
    return HeadDescription("dspark" if rank else "dflash", options, replace(files.layer(), qk_norm=True), names)


def block_obstacles(head: Head, taps: range) -> dict[str, Any]:
    if not isinstance(head, BlockHead):
        return {"architecture, which is no block head": True}
    return {
        f"taps {list(head.taps)}": list(head.taps) != sorted({*head.taps} & {*taps}),  # Servers collect them in order.
        "windows of several sizes": len({*head.windows} - {0}) > 1,
        "causal full layers": head.config.causal,
    }


def qwen3_config(head: BlockHead) -> dict[str, Any]:
    config = {
        key: value for key, value in llama_config(head).items() if key not in ("draft_vocab_size", "architectures")
    }
    sliding = {"use_sliding_window": any(head.windows)}  # Without this, transformers drops the window.
    return {"layer_types": ["full_attention"] * head.cache_layers} | config | sliding


def dspark_keys(head: BlockHead) -> dict[str, Any]:
    config = head.config
    return {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence,
        "confidence_head_with_markov": config.confidence_with_markov and config.markov_rank > 0,
    }


def has_dspark_parts(head: BlockHead) -> bool:
    return bool(head.config.markov_rank or head.config.confidence)
