"""What the formats have in common: a Llama-style config, and EAGLE-3's tensors."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jspec.common.errors import require
from jspec.heads.eagle import Eagle1, Eagle3
from jspec.heads.formats.keys import BOOKKEEPING, LAYER, Keys
from jspec.heads.head import Borrowed, Head
from jspec.models.fused_mlp import separate_mlps
from jspec.models.layers import LayerConfig
from jspec.models.weights import named_variables

NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
EXPORT_MARK = "Exported by jspec"  # In the model card of every export.
FULL, SLIDING = "full_attention", "sliding_attention"
_LAYER_SECTIONS = "transformer_layer_config", "text_config"
# The tensors show how many taps there are, and whether fc has a bias.
EAGLE3_KEYS = Keys(
    f"{TAPS_KEY} use_aux_norm {' '.join(NORM_FLAGS)}",
    "num_aux_hidden_states bias",
    {"use_aux_hidden_state": (True,), "is_causal": (True,)},
)
# Mostly NVIDIA Model Optimizer's.
EAGLE_CONFIG_KEYS = Keys(
    f"{TAPS_KEY} norm_before_fc use_aux_hidden_state",
    "parallel_draft_heads_num_layers",
    dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm", "next_layer_regular"), (True,))
    | dict.fromkeys(("use_mtp_layernorm", "eh_proj_before_attn", "return_hidden_post_norm"), (False,))
    | {"parallel_draft_step": (1,)},
)
_OLD_NORM_NAMES = {"aux_norm_low.": "fc_norm.0.", "aux_norm_mid.": "fc_norm.1.", "aux_norm_high.": "fc_norm.2."}

Config = Mapping[str, Any]
Export = tuple[dict[str, Any], dict[str, np.ndarray]]


@dataclass(frozen=True)
class HeadDescription:
    """What to build for some files, in jspec's terms."""

    arch: str
    options: dict[str, Any]
    layer: LayerConfig
    own_names: dict[str, str]  # For each stored tensor that is used, its attribute path in the head.
    notes: dict[str, Any] = field(default_factory=dict)
    target_layers: int | None = None  # If the files say how many its target has.


@dataclass(frozen=True)
class HeadFiles:
    """A stored head, without its weights."""

    folder: Path
    config: Config
    shapes: Mapping[str, tuple[int, ...]]
    target_layers: int | None = None  # Of the target that it is read for.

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
        """`eagle_config` numbers a tap by the layer that writes it. The top-level key, like jspec, by the one that
        reads it. So does a list that holds L, as in NVIDIA's head for gpt-oss, since the last layer is L - 1.
        """
        ids = list(self.eagle_config.get(TAPS_KEY) or ())
        return ids if self.target_layers in ids else [tap + 1 for tap in ids]

    @property
    def layer_types(self) -> list[str]:
        """Where they are not listed, as transformers' Qwen3 config fills them in."""
        layer = self.layer_json
        slides = layer.get("model_type") == "qwen3" and layer.get("use_sliding_window") and layer.get("sliding_window")
        first = layer.get("max_window_layers", 28) if slides else math.inf
        return layer.get("layer_types") or [SLIDING if index >= first else FULL for index in range(self.layers)]

    @property
    def layers(self) -> int:
        return self.layer_json.get("num_hidden_layers", 1)

    @property
    def window(self) -> int:
        """Of its sliding layers. A Qwen3 config can switch it off."""
        layer = self.layer_json
        is_off = layer.get("model_type") == "qwen3" and layer.get("use_sliding_window") is False
        return 0 if is_off else layer.get("sliding_window") or 0

    def require_known(self, own: Keys, **sections: Keys) -> None:
        """Refuse any key but those of a layer, the format's `own`, and those of its nested `sections`."""
        layer = next((name for name in _LAYER_SECTIONS if self.config.get(name)), None)
        if layer is not None:
            sections[layer] = LAYER | Keys(harmless="num_aux_hidden_states")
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
        """As the code that trains heads builds it. Unless RoPE is scaled, that code rotates the whole of each head,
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
        hidden_size = self.config.get("target_hidden_size") or self.layer_json.get("hidden_size")
        hidden_size = hidden_size or self.layer().hidden_size  # This says what the config lacks.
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


def read_eagle3(
    files: HeadFiles, taps: Sequence[int] | None, layer: LayerConfig | None = None, later_norm: str = "input_layernorm"
) -> HeadDescription:
    """As the servers read it. A layer after the first may store two input norms, of which `later_norm` is used."""
    files.require_eagle()
    require(
        files.eagle_config.get("use_aux_hidden_state", True),
        f"{files.folder} sets use_aux_hidden_state to false, which is not supported.",
    )
    config, windows = files.config, [files.window * (kind == SLIDING) for kind in files.layer_types]
    options: dict[str, Any] = {flag: bool(config.get(flag)) for flag in NORM_FLAGS}
    options |= {
        "norm_before_fc": bool(files.eagle_config.get("norm_before_fc", options["norm_before_fc"])),
        "fc_norm": options["fc_norm"] or bool(config.get("use_aux_norm")),
        "own_lm_head": "lm_head.weight" in files.shapes,
        "layers": files.layers,
        "windows": windows if any(windows) else [],
        "taps": taps or None,
    }
    return HeadDescription("eagle3", options, layer or files.layer(), _eagle3_names(files.names, later_norm))


def _eagle3_names(names: Mapping[str, str], later_norm: str) -> dict[str, str]:
    found = {}
    for stored in names:
        name = stored.replace("layers.0.", "midlayer.")
        for old, new in _OLD_NORM_NAMES.items():
            name = name.replace(old, new)
        if later := re.match(r"layers\.(\d+)\.(\w+)(\..*)", name):
            index, module, rest = later.groups()
            if module in ("hidden_norm", "input_layernorm"):
                if module != later_norm and f"layers.{index}.{later_norm}.weight" in names:
                    continue
                module = "input_layernorm"
            name = f"later_layers.{int(index) - 1}.{module}{rest}"
        found[stored] = name
    return found


def misread_if(condition: Any, found: HeadDescription) -> HeadDescription:
    """Mark a head with which the first release computed something else, so that its results count as stale."""
    return replace(found, notes={"corrections": ["reads its config as the servers do"]}) if condition else found


def llama_config(head: Head) -> dict[str, Any]:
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
        kinds = [SLIDING if window else FULL for window in head.windows]
        # Without the last key, transformers drops a Qwen3 layer's window.
        config |= {"layer_types": kinds, "sliding_window": max(head.windows), "use_sliding_window": True}
    if isinstance(head, Eagle1):
        return config | {"bias": head.config.bias}
    # Where this key is present, EAGLE's own code does not copy the target's embedding.
    other_size = {} if hidden_size == layer.hidden_size else {"target_hidden_size": hidden_size}
    return config | {"draft_vocab_size": len(head.token_ids())} | other_size


def stored_variables(head: Head) -> dict[str, nnx.Variable]:
    variables = named_variables(separate_mlps(head)).items()
    return {name: value for name, value in variables if not isinstance(value, Borrowed) and name != "vocabulary"}


def head_tensors(head: Head, output_rows: bool = True, always_map: bool = False) -> dict[str, np.ndarray]:
    """`output_rows` adds those that an EAGLE-3 head borrows. `always_map` adds d2t for a full vocabulary too."""
    tensors = {name: np.asarray(variable[...]) for name, variable in stored_variables(head).items()}
    if output_rows and type(head) is Eagle3:
        tensors["lm_head.weight"] = np.asarray(head.lm_head.weight[...])
    if head.vocabulary is not None or always_map:
        ids = np.asarray(head.token_ids(), np.int64)
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(head.target_sizes[1]), ids)}
    return tensors


def eagle3_obstacles(head: Head, flags: Sequence[str], taps: Sequence[int]) -> dict[str, Any]:
    """Each feature of a head, and whether it stands in the way of a format that has only these `flags` and `taps`."""
    if type(head) is not Eagle3:
        return {"EAGLE-1 architecture" if type(head) is Eagle1 else f"{type(head).__name__} architecture": True}
    return {flag: getattr(head.config, flag) and flag not in flags for flag in NORM_FLAGS} | {
        "two norms before fc": head.config.fc_norm and head.config.norm_before_fc,
        "norm_logits=False": not head.config.norm_logits,  # The servers always apply the final norm.
        # They collect each layer once, in layer order.
        f"taps {list(head.taps)}": list(head.taps) != sorted({*head.taps} & {*taps}),
    }
