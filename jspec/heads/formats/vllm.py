"""vLLM's flat format, `Eagle3LlamaForCausalLM`, which has its taps and flags at the top of its config."""

from dataclasses import replace

from jspec.heads.formats import eagle3
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import TAPS_KEY, Config, HeadDescription, HeadFiles
from jspec.models.layers import LayerConfig


def recognises(config: Config) -> bool:
    return any(name.startswith("Eagle3") for name in config.get("architectures") or ())


def read(files: HeadFiles, layer: LayerConfig | None = None) -> HeadDescription:
    # These two keys are DeepSpec's, which counts layers' outputs where jspec counts their inputs.
    files.require_known(eagle3.KEYS | Keys("target_layer_ids num_target_layers"), eagle_config=eagle3.EAGLE_CONFIG_KEYS)
    after_layers = [layer + 1 for layer in files.config.get("target_layer_ids") or ()]
    found = eagle3.read(files, files.config.get(TAPS_KEY) or files.nested_taps or after_layers, layer)
    if any(found.options[key] for key in ("taps", "norm_output", "norm_before_residual")):
        found.notes["layout_from_config"] = True  # EAGLE's own code would ignore these.
    return replace(found, target_layers=files.config.get("num_target_layers"))
