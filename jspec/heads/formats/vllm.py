"""vLLM's flat layout, `Eagle3LlamaForCausalLM`, which has its taps and flags at the top of its config."""

from dataclasses import replace

from jspec.heads.formats.keys import Keys
from jspec.heads.formats.shared import (
    EAGLE3_KEYS,
    EAGLE_CONFIG_KEYS,
    TAPS_KEY,
    Config,
    HeadDescription,
    HeadFiles,
    misread_if,
    read_eagle3,
)
from jspec.models.layers import LayerConfig


def recognises(config: Config) -> bool:
    return any(name.startswith("Eagle3") for name in config.get("architectures") or ())


def read(files: HeadFiles, layer: LayerConfig | None = None) -> HeadDescription:
    # The two more keys are DeepSpec's. It numbers a tap by the layer that writes it.
    files.require_known(EAGLE3_KEYS | Keys("target_layer_ids num_target_layers"), eagle_config=EAGLE_CONFIG_KEYS)
    after_layers = [layer + 1 for layer in files.config.get("target_layer_ids") or ()]
    found = read_eagle3(files, files.config.get(TAPS_KEY) or files.nested_taps or after_layers, layer)
    found = replace(found, target_layers=files.config.get("num_target_layers"))
    return misread_if(any(found.options[key] for key in ("taps", "norm_output", "norm_before_residual")), found)
