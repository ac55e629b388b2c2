"""Block heads in z-lab's and SpecForge's format, and in DeepSpec's, which differs only in where its keys are."""

from dataclasses import replace
from typing import Any

from jspec.common.errors import require
from jspec.heads.block import SCALARS
from jspec.heads.dflash2 import SIZES
from jspec.heads.formats import blocks
from jspec.heads.formats.features import features_of, kind_of
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import SLIDING, TAPS_KEY, Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import Export, head_tensors
from jspec.models.outline import Outline

READERS = "z-lab's DFlash, SpecForge and SGLang"
_LACKS = "causal full layers, reduced vocabulary, own output rows, own embedding"
LACKS = {
    "dflash": _LACKS,
    "dflash2": f"{_LACKS}, shift with no Markov head",
    "dspark": f"{_LACKS}, Markov or confidence head with no shift",
}
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
_IS_SHIFTED = {
    "DFlashDraftModel": False,
    "DFlash2DraftModel": False,
    "DSparkDraftModel": True,
    "Qwen3DSparkModel": True,
}
# Each may be at the top or in dflash_config, which takes precedence.
_KEYS = blocks.KEYS | Keys(
    f"target_layer_ids num_target_layers projector_type causal causal_head use_swa swa_window_size {' '.join(SCALARS)}"
)


def recognises(config: Config) -> bool:
    names = " ".join(config.get("architectures") or ()).lower()
    return "dflash_config" in config or any(family in names for family in ("dflash", "dspark", "domino"))


def read(files: HeadFiles) -> HeadDescription:
    config = files.config
    own = {**config, **(config.get("dflash_config") or {})}
    name = (config.get("architectures") or ["DFlashDraftModel"])[0]
    require(
        name in _IS_SHIFTED,
        f"{files.folder} is a {name}, a variant that jspec does not have. It reads {', '.join(_IS_SHIFTED)}.",
    )
    is_dflash2 = name == ARCHITECTURES["dflash2"]
    keys = _KEYS | blocks.DFLASH2_KEYS if is_dflash2 else _KEYS
    files.require_known(keys | Keys(f"is_causal {TAPS_KEY}"), dflash_config=keys)
    taps = [layer + 1 for layer in own.get("target_layer_ids") or ()]  # It counts outputs, and jspec inputs.
    for_vllm = config.get(TAPS_KEY) or taps
    require(taps in ([], for_vllm), f"{files.folder} has a {TAPS_KEY} that is not its target_layer_ids plus 1.")
    taps, layers = for_vllm, own.get("num_target_layers")
    require(
        (layers or files.target_layers) not in taps,
        f"{files.folder} taps the target's last layer, which some tools read before the final norm and some after.",
    )
    shifted = _first_set(own.get("sample_from_anchor"), _IS_SHIFTED[name] or own.get("projector_type") == "dspark")
    found = blocks.read(files, own, taps, bool(shifted), *_attention(files, own), is_dflash2)
    return replace(found, target_layers=layers)


def _attention(files: HeadFiles, own: Config) -> tuple[list[int], bool | None]:
    """Each layer's window, and whether all layers are causal. vLLM's rules, with JetSpec's `causal_head`."""
    causal = _first_set(files.config.get("is_causal"), own.get("causal"), own.get("causal_head") or None)
    require(
        causal or not own.get("causal_head"), f"{files.folder} sets causal_head, but also says that it is not causal."
    )
    slides = [kind == SLIDING for kind in files.layer_types]
    if own.get("use_swa") and not any(slides):
        slides, causal = [True] * files.layers, bool(causal)
    window = own.get("swa_window_size") or files.window
    require(
        window or not any(slides),
        f"{files.folder} has sliding layers but no window. Set sliding_window and use_sliding_window.",
    )
    return [window * one for one in slides], causal


def _first_set(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def write(head: Any, target: Outline) -> Export:
    own = {"mask_token_id": head.config.mask_token, "target_layer_ids": [tap - 1 for tap in head.taps]}
    own |= blocks.options_named(head, *SCALARS, *SIZES)
    if head.config.shifted:
        own |= {"projector_type": "dspark", **blocks.dspark_keys(head)}
    config = blocks.qwen3_config(head) | {
        "architectures": [ARCHITECTURES["dspark" if head.config.shifted else str(kind_of(head))]],
        "num_target_layers": len(target.layers),
        "block_size": head.config.block_size,
        "dflash_config": own,
    }
    if head.config.causal or "window that is not causal" in features_of(head):
        config["is_causal"] = head.config.causal
    return config, head_tensors(head)
