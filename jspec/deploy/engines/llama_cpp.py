"""llama.cpp, at commit f5e6915."""

import shlex
from collections.abc import Iterator
from typing import Any

from jspec.deploy.engines.scripts import Deployment, script, serving_script
from jspec.deploy.engines.support import (
    Support,
    TapRule,
    differing_masks,
    differing_options,
    differing_taps,
    other_architecture,
    outside_dflash_config,
)
from jspec.heads.block import SCALARS
from jspec.heads.dflash2 import SIZES
from jspec.heads.eagle import default_taps
from jspec.heads.formats.reading import TAPS_KEY, HeadFiles

_UNTAPPED = "deepseek_v3 deepseek_v32 gemma3 gemma3_text glm4_moe glm4_moe_lite glm_moe_dsa gpt2 mimo qwen2 smollm3"
_THREE_TAPS, _BLOCK_TAPS = TapRule(first=0, counts=range(3, 4), not_from=_UNTAPPED), TapRule(not_from=_UNTAPPED)
_EAGLE3 = "norm_before_residual, norm_before_fc, reduced vocabulary, own embedding, own hidden size"
_DSPARK = "reduced vocabulary, own output rows, Markov or confidence head with no shift"
# It has one mask for all layers, so its sliding layers are causal only if every layer is.
_BLOCKS = "causal full layers, window that is not causal, input_embedding_scale"
_RAW_EMBEDDING = {"input_embedding_scale": 1.0}  # With no such key, its converter scales a Gemma's by the root of H.
SUPPORTS = (
    Support("eagle3", "draft-eagle3", "specforge", _EAGLE3, _THREE_TAPS),
    Support("dflash", "draft-dflash", "dflash", _BLOCKS, _BLOCK_TAPS, config=_RAW_EMBEDDING),
    Support("dflash2", "draft-dflash2", "dflash", ", ".join((_BLOCKS, *SCALARS)), _BLOCK_TAPS, config=_RAW_EMBEDDING),
    Support("dspark", "draft-dspark", "dflash", _BLOCKS, _BLOCK_TAPS, config=_RAW_EMBEDDING),
    Support("dspark", "draft-dspark", "speculators", _DSPARK, _BLOCK_TAPS),
    Support(
        "mtp", "draft-mtp", "mtp", convention="sglang", target_tables=("model.embed_tokens", "model.norm", "lm_head")
    ),
)
WITHOUT_MTP = ("deepseek_v3", "mimo")  # Its converter cannot write DeepSeek-V3's layer apart from the target.
RUNS_OTHERWISE = {
    "assistant": "It puts an assistant's queries one position later than jspec, vLLM and SGLang do, and leaves out its "
    "clusters, so it would accept other tokens. Use vllm or sglang, or convert `export --format assistant` yourself."
}


def misreadings(files: HeadFiles, head: Any, kind: str) -> Iterator[str]:
    config = files.config
    if kind == "eagle3":
        yield from differing_taps(head, config.get(TAPS_KEY) or default_taps(files.target_layers or 0))
        yield from differing_options(head, norm_before_fc=config.get("norm_before_fc"))
        if "draft_vocab_size" not in config:
            yield "Its converter tells an EAGLE-3 head by draft_vocab_size, which the config lacks."
    elif kind == "mtp":
        if not any(name.endswith("embed_tokens.weight") for name in files.shapes):
            yield "Its converter needs the target's embedding beside the layer."
    elif kind != "dspark" and "speculators_model_type" in config:
        yield "Its converter fails on a DFlash head in speculators' format."
    else:
        causal = config.get("is_causal", (config.get("dflash_config") or {}).get("causal"))
        yield from differing_masks(head, bool(causal))
        yield from outside_dflash_config(files, head, *SIZES)
        if any(head.windows) and not (
            config.get("use_sliding_window") or config.get("dflash_config", {}).get("use_swa")
        ):
            yield "It ignores the window, since use_sliding_window is not set."
        if kind == "dflash":
            yield from other_architecture(files, "DFlashDraftModel")


def scripts(deployment: Deployment) -> dict[str, str]:
    convert = f"convert_hf_to_gguf.py --outtype {'f32' if deployment.is_float32 else 'bf16'}"
    if deployment.support.kind == "mtp":  # The converter takes it for a part of the target, with the same tokenizer.
        steps = [
            f'{convert} "$target" --no-nextn --outfile target.gguf',
            """find -L "$target" -maxdepth 1 -name 'tokenizer*' -exec cp -f {} . ';'""",
            f'{convert} "$PWD" --mtp --outfile head.gguf',
        ]
    else:
        steps = [
            f'{convert} "$target" --outfile target.gguf',
            f'{convert} "$PWD" --target-model-dir "$target" --outfile head.gguf',
        ]
    float32_caches = ["-ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --flash-attn off"] if deployment.is_float32 else []
    return {
        "convert.sh": script("Needs llama.cpp's convert_hf_to_gguf.py on the PATH.", deployment.find_target(), *steps),
        "serve.sh": serving_script(
            f"llama-server --offline --metrics --model target.gguf --alias {shlex.quote(deployment.target_name)}",
            f"-md head.gguf --spec-type {deployment.support.method} --spec-draft-n-max {deployment.tree.depth}",
            *float32_caches,
        ),
    }
