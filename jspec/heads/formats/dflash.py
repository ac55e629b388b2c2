"""Block heads in z-lab's and SpecForge's layout, and in DeepSpec's, which differs only in where its keys are."""

from dataclasses import replace
from typing import Any

from jspec.common.errors import require
from jspec.heads.block import BlockHead
from jspec.heads.formats.blocks import block_obstacles, dspark_keys, has_dspark_parts, qwen3_config, read_block
from jspec.heads.formats.shared import Config, Export, HeadDescription, HeadFiles, head_tensors
from jspec.heads.head import Borrowed, Head
from jspec.models.model import Model

READERS = "z-lab's DFlash, SpecForge and SGLang"
_IS_SHIFTED = {"DFlashDraftModel": False, "DSparkDraftModel": True, "Qwen3DSparkModel": True}


def recognises(config: Config) -> bool:
    names = " ".join(config.get("architectures") or ()).lower()
    return "dflash_config" in config or any(family in names for family in ("dflash", "dspark", "domino"))


def read(files: HeadFiles) -> HeadDescription:
    config = files.config
    own, name = (
        {**config, **(config.get("dflash_config") or {})},
        (config.get("architectures") or ["DFlashDraftModel"])[0],
    )
    require(
        name in _IS_SHIFTED,
        f"{files.folder} is a {name}, a variant that jspec does not have. It reads {', '.join(_IS_SHIFTED)}.",
    )
    taps = [layer + 1 for layer in own.get("target_layer_ids") or ()]  # These number a tap by the layer that writes it.
    layers = config.get("num_target_layers")
    require(
        layers not in taps,
        f"{files.folder} taps the target's last layer, which some tools read before the final norm and some after.",
    )
    shifted = _IS_SHIFTED[name] or own.get("projector_type") == "dspark"
    causal = next((value for value in (config.get("is_causal"), own.get("causal")) if value is not None), None)
    return replace(read_block(files, own, taps, shifted, causal), target_layers=layers)


def obstacles(head: Head, target: Model) -> dict[str, Any]:
    found = block_obstacles(head, range(1, len(target.layers)))
    if not isinstance(head, BlockHead):
        return found
    return found | {
        f"reduced vocabulary (train it with draft_vocab {target.vocab_size})": head.vocabulary is not None,
        "own output rows": not isinstance(head.lm_head.weight, Borrowed),
        "own embedding": not isinstance(head.embed_tokens.weight, Borrowed),
        "Markov or confidence head with no shift": has_dspark_parts(head) and not head.config.shifted,
    }


def write(head: Any, target: Model) -> Export:
    own = {"mask_token_id": head.config.mask_token, "target_layer_ids": [tap - 1 for tap in head.taps]}
    config = qwen3_config(head) | {
        "architectures": ["DSparkDraftModel" if head.config.shifted else "DFlashDraftModel"],
        "num_target_layers": len(target.layers),
        "block_size": head.config.block_size,
        "dflash_config": own | ({"projector_type": "dspark", **dspark_keys(head)} if head.config.shifted else {}),
    }
    return config, head_tensors(head)
