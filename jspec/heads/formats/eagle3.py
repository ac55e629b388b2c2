"""What the formats of EAGLE-3 heads have in common."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import TAPS_KEY, HeadDescription, HeadFiles
from jspec.models.layers import LayerConfig

NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# The tensors show how many taps there are, and whether fc has a bias.
KEYS = Keys(
    f"{TAPS_KEY} use_aux_norm norm_logits {' '.join(NORM_FLAGS)}",
    "num_aux_hidden_states bias",
    {"use_aux_hidden_state": (True,), "is_causal": (True,)},
)
# Mostly NVIDIA Model Optimizer's.
EAGLE_CONFIG_KEYS = Keys(
    f"{TAPS_KEY} norm_before_fc",
    "parallel_draft_heads_num_layers",
    dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm", "next_layer_regular"), (True,))
    | dict.fromkeys(("use_mtp_layernorm", "eh_proj_before_attn", "return_hidden_post_norm"), (False,))
    | {"use_aux_hidden_state": (True,), "parallel_draft_step": (1,)},
)
_OLD_NORM_NAMES = {"aux_norm_low.": "fc_norm.0.", "aux_norm_mid.": "fc_norm.1.", "aux_norm_high.": "fc_norm.2."}


def read(
    files: HeadFiles, taps: Sequence[int] | None, layer: LayerConfig | None = None, later_norm: str = "input_layernorm"
) -> HeadDescription:
    """As the servers read it. A layer after the first may store two input norms, of which `later_norm` is used."""
    files.require_eagle()
    config, windows = files.config, files.windows
    options: dict[str, Any] = {flag: bool(config.get(flag)) for flag in NORM_FLAGS}
    options |= {
        "norm_before_fc": bool(files.eagle_config.get("norm_before_fc", options["norm_before_fc"])),
        "fc_norm": options["fc_norm"] or bool(config.get("use_aux_norm")),
        "norm_logits": config.get("norm_logits", True),
        "own_lm_head": "lm_head.weight" in files.shapes,
        "layers": files.layers,
        "windows": windows if any(windows) else [],
        "taps": taps or None,
    }
    return HeadDescription("eagle3", options, layer or files.layer(), _own_names(files.names, later_norm))


def _own_names(names: Mapping[str, str], later_norm: str) -> dict[str, str]:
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


def stored_name(own: str, first_layer: str, later_norm: str = "input_layernorm") -> str:
    """The inverse of `_own_names`, for a format with these names for the first layer and a later one's input norm."""
    if later := re.match(r"later_layers\.(\d+)\.(.*)", own):
        return f"layers.{int(later[1]) + 1}.{later[2].replace('input_layernorm', later_norm)}"
    return own.replace("midlayer", first_layer)
