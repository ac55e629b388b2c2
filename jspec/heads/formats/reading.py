"""A stored head's files, and what a format makes of them. Every format has a Llama-style config."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.common.errors import require
from jspec.heads.formats.keys import BOOKKEEPING, LAYER, Keys
from jspec.models.layers import LayerConfig

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
EXPORT_MARK = "Exported by jspec"  # In the model card of every export.
FULL, SLIDING = "full_attention", "sliding_attention"
_LAYER_SECTIONS = "transformer_layer_config", "text_config"

Config = Mapping[str, Any]


@dataclass(frozen=True)
class HeadDescription:
    """The head that a format found in some files, in jspec's terms."""

    arch: str
    options: dict[str, Any]
    layer: LayerConfig
    own_names: dict[str, str]  # For each stored tensor that is used, its attribute path in the head.
    notes: dict[str, Any] = field(default_factory=dict)
    target_layers: int | None = None  # How many layers its target has, if the files say.
    check_target: Callable[[Any, Any], None] = lambda target, name: None  # If the files say more of it than its sizes.


@dataclass(frozen=True)
class HeadFiles:
    """A stored head, without its weights."""

    folder: Path
    config: Config
    shapes: Mapping[str, tuple[int, ...]]
    target_layers: int | None = None  # How many layers the target has, if a target is given.

    @property
    def layer_json(self) -> Config:
        return next(filter(None, map(self.config.get, _LAYER_SECTIONS)), self.config)

    @property
    def eagle_config(self) -> Config:
        return self.config.get("eagle_config") or {}

    @property
    def names(self) -> dict[str, str]:
        return {name: name for name in self.shapes if not name.endswith("inv_freq")}

    @property
    def nested_taps(self) -> list[int]:
        """The taps in `eagle_config`, which counts layers' outputs where jspec counts their inputs. A list that holds
        L, as in NVIDIA's head for gpt-oss, must count inputs already, since the last layer is L - 1.
        """
        ids = list(self.eagle_config.get(TAPS_KEY) or ())
        return ids if self.target_layers in ids else [tap + 1 for tap in ids]

    @property
    def layer_types(self) -> list[str]:
        """If the config does not list them, they are filled in as transformers' Qwen3 config does."""
        layer = self.layer_json
        slides = layer.get("model_type") == "qwen3" and layer.get("use_sliding_window") and layer.get("sliding_window")
        first = layer.get("max_window_layers", 28) if slides else math.inf
        return layer.get("layer_types") or [SLIDING if index >= first else FULL for index in range(self.layers)]

    @property
    def layers(self) -> int:
        return self.layer_json.get("num_hidden_layers", 1)

    @property
    def window(self) -> int:
        """The window of the sliding layers. A Qwen3 config can switch it off."""
        layer = self.layer_json
        is_off = layer.get("model_type") == "qwen3" and layer.get("use_sliding_window") is False
        return 0 if is_off else layer.get("sliding_window") or 0

    @property
    def windows(self) -> list[int]:
        return [self.window * (kind == SLIDING) for kind in self.layer_types]

    def require_known(self, own: Keys, **sections: Keys) -> None:
        """Refuse any key but those of a layer, the format's `own`, and those of its nested `sections`."""
        layer = next((name for name in _LAYER_SECTIONS if self.config.get(name)), None)
        if layer is not None:
            sections[layer] = LAYER | Keys(harmless="num_aux_hidden_states") | sections.get(layer, Keys())
        top = own | Keys(" ".join(sections)) | (BOOKKEEPING if layer else LAYER)
        unknown = [(key, self.config[key]) for key in top.unknown_in(self.config)]
        for name, keys in sections.items():
            section = self.config.get(name) or {}
            require(isinstance(section, dict), f"{name} in the config.json of {self.folder} must be an object.")
            unknown += [(f"{name}.{key}", section[key]) for key in keys.unknown_in(section)]
        require(
            not unknown,
            f"{self.folder} is a variant that jspec does not have: it uses "
            f"{', '.join(f'{key} = {json.dumps(value):.40}' for key, value in unknown)}. "
            "If you know that a key does not change the drafts, delete it from a copy of config.json.",
        )

    def layer(self, **overrides: Any) -> LayerConfig:
        """The layer as other trainers build it. Unless RoPE is scaled, they rotate the whole of each attention head,
        whatever partial_rotary_factor the config has kept from its target.
        """
        layer = self.stated_layer(**overrides)
        return replace(layer, rope=replace(layer.rope, fraction=1.0)) if layer.rope.kind == "default" else layer

    def stated_layer(self, **overrides: Any) -> LayerConfig:
        layer = LayerConfig.from_json({**self.layer_json, **overrides})
        # A Llama layer can stand under Qwen3's config. qkv_bias is EAGLE's own key, in its heads for Qwen2.
        qk_norm = self.layer_json.get("model_type") == "qwen3" and any(".q_norm." in name for name in self.shapes)
        return replace(layer, qk_norm=qk_norm, qkv_bias=layer.qkv_bias or bool(self.layer_json.get("qkv_bias")))

    def target_sizes(self, vocab_size: int) -> tuple[int, int]:
        """The target's hidden size and vocabulary. `vocab_size` is for a config that states none."""
        hidden_size = self.config.get("target_hidden_size") or self.config.get("backbone_hidden_size")
        hidden_size = hidden_size or self.layer_json.get("hidden_size")
        hidden_size = hidden_size or self.layer().hidden_size  # Raises an error that names the missing key.
        return hidden_size, self.layer_json.get("vocab_size", vocab_size)

    def require_eagle(self) -> None:
        require(
            "fc.weight" in self.shapes,
            f"{self.folder} is not a draft head: it has no fc.weight. "
            "For a small language model, use the drafter 'model'.",
        )


def card_of_export(folder: Path) -> str:
    """The model card, if jspec exported the head in `folder`."""
    path = folder / "README.md"
    card = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return card if EXPORT_MARK in card else ""
