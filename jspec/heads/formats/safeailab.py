"""The format of EAGLE's own code, for EAGLE-1/2 and EAGLE-3 heads."""

from jspec.heads.eagle import Eagle3
from jspec.heads.formats import eagle3, vllm
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import Export, head_tensors, llama_config
from jspec.heads.head import Head
from jspec.models.outline import Outline

READERS = "SafeAILab's EAGLE"
_NOT_IN_ITS_LAYER = "head size, RoPE scaling, q/k norm, sliding window, attention or MLP bias"
LACKS = {
    "eagle1": f"{_NOT_IN_ITS_LAYER}, reduced vocabulary",
    "eagle3": f"{_NOT_IN_ITS_LAYER}, q/k/v bias, several layers, {', '.join(eagle3.NORM_FLAGS)}",
}


def recognises(config: Config) -> bool:
    return True  # Its config is a plain model's, with no mark of its own.


def read(files: HeadFiles) -> HeadDescription:
    files.require_eagle()
    layer = files.layer(head_dim=None)  # EAGLE's code ignores head_dim.
    if "draft_vocab_size" in files.config or any("hidden_norm" in name for name in files.shapes):
        return vllm.read(files, layer)  # vLLM loads these too, and honours the same keys in them.
    files.require_known(Keys("bias"))
    options = {"bias": bool(files.config.get("bias", True)), "layers": files.layers}
    return HeadDescription("eagle1", options, layer, files.names)


def write(head: Head, target: Outline) -> Export:
    return llama_config(head), head_tensors(head, always_map=type(head) is Eagle3)
