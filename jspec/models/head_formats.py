"""What the config.json of each head format means."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.console import warn
from jspec.errors import require
from jspec.files import check_version
from jspec.models.eagle import Eagle1
from jspec.models.head import Head
from jspec.models.layers import LayerConfig

FORMAT_VERSION = 1
SPECFORGE_ARCHITECTURE = "LlamaForCausalLMEagle3"
SPECULATORS_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
EXPORT_MARK = "Exported by jspec"  # In the model card of every export.
_OLD_NORM_NAMES = {"aux_norm_low.": "fc_norm.0.", "aux_norm_mid.": "fc_norm.1.", "aux_norm_high.": "fc_norm.2."}

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class HeadDescription:
    format: str
    arch: str
    options: dict[str, Any]
    layer: LayerConfig
    target_sizes: tuple[int, int]  # The target's hidden size and vocabulary.
    own_names: dict[str, str]  # For each stored tensor that is used, its attribute path in the head.
    notes: dict[str, Any] = field(default_factory=dict)


def format_of(config: Mapping[str, Any]) -> str:
    architectures = config.get("architectures") or ()
    if "jspec" in config:
        return "jspec"
    if "speculators_model_type" in config:
        return "speculators"
    if SPECFORGE_ARCHITECTURE in architectures:
        return "specforge"
    return "vllm" if any(name.startswith("Eagle3") for name in architectures) else "safeailab"


def describe_head(config: Mapping[str, Any], shapes: Shapes, vocab_size: int, folder: Path) -> HeadDescription:
    """Recognise the format, and translate its options. `vocab_size` is for a config that states none."""
    format, layer_json = format_of(config), dict(config.get("transformer_layer_config") or config)
    layer = LayerConfig.from_json(
        layer_json | ({"head_dim": None} if format == "safeailab" else {})
    )  # It ignores that.
    if layer_json.get("qkv_bias"):  # EAGLE's own key, in the heads for Qwen2.
        layer = replace(layer, qkv_bias=True)
    if layer_json.get("model_type") == "qwen3" and any(".q_norm." in name for name in shapes):
        layer = replace(layer, qk_norm=True)  # A Llama layer can stand under Qwen3's config.
    sizes = config.get("target_hidden_size") or layer.hidden_size, layer_json.get("vocab_size", vocab_size)
    names, layers = (
        {name: name for name in shapes if not name.endswith("inv_freq")},
        layer_json.get("num_hidden_layers", 1),
    )

    if format == "jspec":
        check_version(config["jspec"], FORMAT_VERSION, folder / "config.json")
        notes = {key: value for key, value in config["jspec"].items() if key != "format_version"}
        return HeadDescription(format, notes["arch"], notes["options"], layer, sizes, names, notes)
    require(
        "fc.weight" in shapes,
        f"{folder} is not an EAGLE head: it has no fc.weight. For a small language model, use the drafter 'model'.",
    )
    kind = config.get("speculators_model_type", "eagle3")
    require(kind == "eagle3", f"{folder} is a speculators model of type {kind!r}. Only 'eagle3' is supported.")
    if format == "safeailab" and "draft_vocab_size" not in config and not any("hidden_norm" in name for name in names):
        return HeadDescription(
            format, "eagle1", {"bias": bool(config.get("bias", True)), "layers": layers}, layer, sizes, names
        )

    require(
        (config.get("eagle_config") or {}).get("use_aux_hidden_state", True),
        f"{folder} sets use_aux_hidden_state to false, which is not supported.",
    )
    options = {"own_lm_head": "lm_head.weight" in shapes, "layers": layers, "windows": windows_of(layer_json)}
    options |= {"taps": _taps(config, format), **_norms(config, format, folder)}
    notes = {"corrections": ["reads its config as the servers do"]} if _was_misread(config, format, options) else {}
    return HeadDescription(format, "eagle3", options, layer, sizes, _eagle3_names(names, format), notes)


def windows_of(layer_json: Mapping[str, Any]) -> list[int]:
    kinds = layer_json.get("layer_types") or ()
    windows = [(layer_json.get("sliding_window") or 0) * (kind == "sliding_attention") for kind in kinds]
    return windows if any(windows) else []


def _taps(config: Mapping[str, Any], format: str) -> list[int] | None:
    # SpecForge numbers a tap by the layer that writes it. The top-level key numbers it by the one that reads it.
    written_by = (config.get("eagle_config") or {}).get(TAPS_KEY)
    nested, top_level = written_by and [tap + 1 for tap in written_by], config.get(TAPS_KEY)
    return (nested or top_level if format == "specforge" else top_level or nested) or None


def _norms(config: Mapping[str, Any], format: str, folder: Path) -> dict[str, bool]:
    flags = {flag: bool(config.get(flag)) for flag in SPECULATORS_FLAGS}
    flags["norm_before_fc"] = bool((config.get("eagle_config") or {}).get("norm_before_fc", flags["norm_before_fc"]))
    flags["fc_norm"] |= bool(config.get("use_aux_norm"))
    if format != "specforge" or "norm_output" not in config:
        return flags
    card = folder / "README.md"
    is_own_export = card.is_file() and EXPORT_MARK.encode() in card.read_bytes()
    if not is_own_export:
        warn(
            f"{folder} sets norm_output, which is read as SGLang and vLLM read it: whether the normalised state is fed "
            "back. If SpecForge 0.2 or older trained this head, it meant a norm before the logits."
        )
    # The first release exported a head with no final norm that way. No export since sets this key to false.
    return flags | {"norm_logits": flags["norm_output"] or not is_own_export}


def _was_misread(config: Mapping[str, Any], format: str, options: Mapping[str, Any]) -> bool:
    """Whether the first release loaded this head too, and computed something else with it."""
    if format == "specforge":
        other_taps = config.get(TAPS_KEY) and not (config.get("eagle_config") or {}).get(TAPS_KEY)
        return bool(
            other_taps or options["norm_before_residual"] or ("norm_output" in config and options["norm_logits"])
        )
    return format != "speculators" and any(options[key] for key in ("taps", "norm_output", "norm_before_residual"))


def _eagle3_names(names: Mapping[str, str], format: str) -> dict[str, str]:
    found = {}
    for stored in names:
        name = stored.replace("layers.0.", "midlayer.")
        for old, new in _OLD_NORM_NAMES.items():
            name = name.replace(old, new)
        if later := re.match(r"layers\.(\d+)\.(\w+)(\..*)", name):
            # A later layer may store both norms. SGLang uses hidden_norm, and vLLM input_layernorm.
            index, module, rest = later.groups()
            is_sglangs = format == "specforge" and f"layers.{index}.hidden_norm.weight" in names
            if module == ("input_layernorm" if is_sglangs else "hidden_norm"):
                continue
            name = f"later_layers.{int(index) - 1}.{module.replace('hidden_norm', 'input_layernorm')}{rest}"
        found[stored] = name
    return found


def safeailab_config(head: Head) -> dict[str, Any]:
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
        kinds = ["sliding_attention" if window else "full_attention" for window in head.windows]
        config |= {"layer_types": kinds, "sliding_window": max(head.windows)}
    if isinstance(head, Eagle1):
        return config | {"bias": head.config.bias}
    # Where this key is present, EAGLE's own code does not copy the target's embedding.
    other_size = {} if hidden_size == layer.hidden_size else {"target_hidden_size": hidden_size}
    return config | {"draft_vocab_size": len(head.token_ids())} | other_size
