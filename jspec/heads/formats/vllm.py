"""vLLM's flat layout, `Eagle3LlamaForCausalLM`, which has its taps and flags at the top of its config."""

from jspec.heads.formats.shared import TAPS_KEY, Config, HeadDescription, HeadFiles, misread_if, read_eagle3
from jspec.models.layers import LayerConfig


def recognises(config: Config) -> bool:
    return any(name.startswith("Eagle3") for name in config.get("architectures") or ())


def read(files: HeadFiles, layer: LayerConfig | None = None) -> HeadDescription:
    found = read_eagle3(files, files.config.get(TAPS_KEY) or files.nested_taps, layer)
    return misread_if(any(found.options[key] for key in ("taps", "norm_output", "norm_before_residual")), found)
