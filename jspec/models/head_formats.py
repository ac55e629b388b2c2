"""What the config.json of each head format means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.errors import require
from jspec.files import check_version
from jspec.models.eagle import Eagle1
from jspec.models.head import Head
from jspec.models.layers import LayerConfig
from jspec.models.model import Model

FORMAT_VERSION = 1
SPECFORGE_ARCHITECTURE = "LlamaForCausalLMEagle3"
SPECULATORS_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class HeadDescription:
    arch: str
    options: dict[str, Any]
    layer: LayerConfig
    target_sizes: tuple[int, int]  # The target's hidden size and vocabulary.
    notes: dict[str, Any] = field(default_factory=dict)
    own_name: Callable[[str], str] = str


def describe_head(
    config: Mapping[str, Any], tensors: Mapping[str, Any], target: Model, folder: Path
) -> HeadDescription:
    """Recognise the format, and translate its options."""
    layer_json = dict(config.get("transformer_layer_config") or config)
    layer = LayerConfig.from_json(layer_json)
    if layer_json.get("model_type") == "qwen3" and any(".q_norm." in name for name in tensors):
        layer = replace(layer, qk_norm=True)  # Only speculators builds a Qwen3 layer.
    require(
        "sliding_attention" not in (layer_json.get("layer_types") or ()),
        f"{folder} uses sliding-window attention, which is not supported.",
    )
    sizes = config.get("target_hidden_size") or layer.hidden_size, layer_json.get("vocab_size", target.vocab_size)

    if "jspec" in config:
        check_version(config["jspec"], FORMAT_VERSION, folder / "config.json")
        notes = {key: value for key, value in config["jspec"].items() if key != "format_version"}
        return HeadDescription(notes["arch"], notes["options"], layer, sizes, notes)

    is_eagle3 = "draft_vocab_size" in config or any(name.startswith("midlayer.") for name in tensors)
    require(
        "fc.weight" in tensors,
        f"{folder} is not an EAGLE head: it has no fc.weight. For a small language model, use the drafter 'model'.",
    )
    require(layer_json.get("num_hidden_layers", 1) == 1, f"{folder} has more than one layer, which is not supported.")
    options: dict[str, Any] = {"own_lm_head": True}
    if "speculators_model_type" in config:
        kind = config["speculators_model_type"]
        require(kind == "eagle3", f"{folder} is a speculators model of type {kind!r}. Only 'eagle3' is supported.")
        options |= {flag: bool(config.get(flag)) for flag in SPECULATORS_FLAGS} | {"taps": config.get(TAPS_KEY)}
    elif SPECFORGE_ARCHITECTURE in config.get("architectures", ()):
        # SpecForge numbers a tap by the layer that writes it, not the one that reads it.
        outputs = (config.get("eagle_config") or {}).get(TAPS_KEY)
        options["taps"] = outputs and [tap + 1 for tap in outputs]
        options |= {"fc_norm": bool(config.get("fc_norm")), "norm_logits": bool(config.get("norm_output", True))}
    else:
        layer = LayerConfig.from_json(layer_json | {"head_dim": None})  # SafeAILab ignores head_dim.
        if not is_eagle3:
            return HeadDescription("eagle1", {"bias": bool(config.get("bias", True))}, layer, sizes)
    return HeadDescription(
        "eagle3", options, layer, sizes, own_name=lambda name: name.replace("layers.0.", "midlayer.")
    )


def safeailab_config(head: Head) -> dict[str, Any]:
    hidden_size, vocab_size = head.target_sizes
    config = {
        "architectures": ["LlamaForCausalLM"],
        **head.layer_config.to_json(),
        "num_hidden_layers": head.cache_layers,
        "vocab_size": vocab_size,
        "max_position_embeddings": head.target_positions,
        "tie_word_embeddings": False,
    }
    if isinstance(head, Eagle1):
        return config | {"bias": head.config.bias}
    return config | {"draft_vocab_size": len(head.token_ids()), "target_hidden_size": hidden_size}
