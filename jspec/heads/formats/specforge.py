"""SpecForge's layout, which SGLang loads."""

from dataclasses import replace
from typing import Any

from jspec.common.console import warn
from jspec.heads.formats.shared import (
    EAGLE3_KEYS,
    EAGLE_CONFIG_KEYS,
    TAPS_KEY,
    Config,
    Export,
    HeadDescription,
    HeadFiles,
    card_of_export,
    eagle3_obstacles,
    head_tensors,
    llama_config,
    misread_if,
    read_eagle3,
)
from jspec.heads.head import Borrowed, Head
from jspec.models.model import Model

READERS, ARCHITECTURE = "SpecForge and SGLang", "LlamaForCausalLMEagle3"


def recognises(config: Config) -> bool:
    return ARCHITECTURE in (config.get("architectures") or ())


def read(files: HeadFiles) -> HeadDescription:
    config = files.config
    files.require_known(EAGLE3_KEYS, eagle_config=EAGLE_CONFIG_KEYS)
    found = read_eagle3(files, files.nested_taps or config.get(TAPS_KEY), later_norm="hidden_norm")
    if config.get("norm_output") is False and card_of_export(files.folder):
        # The first release exported a head with no final norm that way. No export since sets this key.
        return replace(found, options=found.options | {"norm_logits": False})
    if "norm_output" in config:
        warn(
            f"{files.folder} sets norm_output, which is read as SGLang and vLLM read it: whether the normalised state "
            "is fed back. If SpecForge 0.2 or older trained this head, it meant a norm before the logits."
        )
    has_only_top_level_taps = config.get(TAPS_KEY) and not files.nested_taps
    return misread_if("norm_output" in config or config.get("norm_before_residual") or has_only_top_level_taps, found)


def obstacles(head: Head, target: Model) -> dict[str, Any]:
    return {
        "q/k norm": head.layer_config.qk_norm,
        "attention bias": head.layer_config.qkv_bias,
        "own embedding": not isinstance(head.embed_tokens.weight, Borrowed),
        "several layers": head.cache_layers > 1,
        "sliding window": any(head.windows),
    } | eagle3_obstacles(head, ("fc_norm",), range(1, len(target.layers)) if len(head.taps) == 3 else ())


def write(head: Any, target: Model) -> Export:
    config = llama_config(head) | {
        "architectures": [ARCHITECTURE],
        "eagle_config": {TAPS_KEY: [tap - 1 for tap in head.taps]},
        TAPS_KEY: list(head.taps),  # vLLM reads only this one.
        "fc_norm": head.config.fc_norm,
    }
    return config, head_tensors(head, always_map=True)
