"""The format of EAGLE's own code, for EAGLE-1/2 and EAGLE-3 heads."""

from typing import Any

from jspec.heads.eagle import Eagle1, Eagle3, default_taps
from jspec.heads.formats import eagle3, vllm
from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import Export, head_tensors, llama_config
from jspec.heads.head import Head
from jspec.models.outline import Outline

READERS = "SafeAILab's EAGLE"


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


def obstacles(head: Head, target: Outline) -> dict[str, Any]:
    layer, taps = head.layer_config, default_taps(len(target.layers))
    found = {
        "head size": layer.head_size * layer.heads != layer.hidden_size,
        "RoPE scaling": layer.rope.kind != "default",
        "q/k norm": layer.qk_norm,
        "sliding window": any(head.windows),
        "attention bias": layer.output_bias or (layer.qkv_bias and type(head) is not Eagle1),
    }
    if type(head) is Eagle1:
        return found | {
            f"reduced vocabulary (train it with draft_vocab {target.vocab_size})": head.vocabulary is not None
        }
    return (
        found
        | {"several layers": head.cache_layers > 1}
        | eagle3.obstacles(head, (), taps if head.taps == taps else ())
    )


def write(head: Head, target: Outline) -> Export:
    return llama_config(head), head_tensors(head, always_map=type(head) is Eagle3)
