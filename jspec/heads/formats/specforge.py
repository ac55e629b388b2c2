"""SpecForge's format, which SGLang loads."""

from typing import Any

from jspec.common.console import warn
from jspec.heads.formats import eagle3
from jspec.heads.formats.reading import TAPS_KEY, Config, HeadDescription, HeadFiles, card_of_export
from jspec.heads.formats.writing import Export, head_tensors, llama_config
from jspec.models.outline import Outline

READERS, ARCHITECTURE = "SpecForge and SGLang", "LlamaForCausalLMEagle3"
LACKS = {
    "eagle3": "q/k norm, attention or MLP bias, q/k/v bias, own embedding, several layers, sliding window, "
    "own hidden size, norm_before_residual, norm_before_fc, norm_output"
}


def recognises(config: Config) -> bool:
    return ARCHITECTURE in (config.get("architectures") or ())


def read(files: HeadFiles) -> HeadDescription:
    config = files.config
    files.require_known(eagle3.KEYS, eagle_config=eagle3.EAGLE_CONFIG_KEYS)
    if "norm_output" in config and not card_of_export(files.folder):
        warn(
            f"{files.folder} sets norm_output, which is read as SGLang and vLLM read it: whether the normalised state "
            "is fed back. If SpecForge 0.2 or older trained this head, it meant a norm before the logits."
        )
    found = eagle3.read(files, files.nested_taps or config.get(TAPS_KEY), later_norm="hidden_norm")
    has_only_top_level_taps = config.get(TAPS_KEY) and not files.nested_taps
    if "norm_output" in config or config.get("norm_before_residual") or has_only_top_level_taps:
        found.notes["layout_from_config"] = True  # SpecForge's own code would not read these as the servers do.
    return found


def write(head: Any, target: Outline) -> Export:
    config = llama_config(head) | {
        "architectures": [ARCHITECTURE],
        "eagle_config": {TAPS_KEY: [tap - 1 for tap in head.taps]},
        TAPS_KEY: list(head.taps),  # vLLM reads only this one.
        "fc_norm": head.config.fc_norm,
    }
    # SpecForge has none of these, nor several layers, but some engines read them in this format.
    config |= {flag: True for flag in eagle3.NORM_FLAGS if getattr(head.config, flag)}
    tensors = head_tensors(head, always_map=True)
    return config, {eagle3.stored_name(name, "midlayer", "hidden_norm"): tensor for name, tensor in tensors.items()}
