"""SGLang, as read in the source of 1.0.1."""

import shlex
from collections.abc import Iterator
from typing import Any

from jspec.deploy.engines.scripts import Deployment, serving_script
from jspec.deploy.engines.support import (
    Support,
    TapRule,
    differing_masks,
    differing_taps,
    other_architecture,
    outside_dflash_config,
)
from jspec.heads.block import SCALARS
from jspec.heads.dflash2 import SIZES
from jspec.heads.eagle import default_taps
from jspec.heads.formats import assistant, specforge
from jspec.heads.formats.reading import SLIDING, TAPS_KEY, HeadFiles

# It takes a single tap, whose size is the head's, for the head's own state, and so skips fc.
_EAGLE3_TAPS = TapRule(counts=range(2, 1000), not_from="gpt2 granitemoe mimo smollm3")
_BLOCK_TAPS = TapRule(not_from="gemma3 gemma3_text glm4_moe gpt2 granitemoe mimo qwen2 smollm3")
_EAGLE3 = "norm_before_fc, fc_norm, norm_output, reduced vocabulary, several layers, own hidden size"
_ANY_MASK = "sliding window, window that is not causal, mix of sliding and full layers, causal full layers"
_EAGLE1_NAME = "LlamaForCausalLMEagle"
SUPPORTS = (
    Support("eagle3", "EAGLE3", "specforge", _EAGLE3, _EAGLE3_TAPS, trees=True),
    # Its fc always has a bias, which stays random if the files have none.
    Support("eagle1", "EAGLE", "safeailab", "bias in fc", trees=True, config={"architectures": [_EAGLE1_NAME]}),
    Support("dflash", "DFLASH", "dflash", _ANY_MASK, _BLOCK_TAPS),
    Support("dflash2", "DFLASH", "dflash", f"{_ANY_MASK}, output_multiplier, final_logit_softcapping", _BLOCK_TAPS),
    Support("dspark", "DSPARK", "dflash", _ANY_MASK, _BLOCK_TAPS),
    Support("mtp", "NEXTN", "mtp", convention="sglang"),
    Support("assistant", "NEXTN", "assistant", trees=True),
)
WITHOUT_MTP = ()
RUNS_OTHERWISE: dict[str, str] = {}


def misreadings(files: HeadFiles, head: Any, kind: str) -> Iterator[str]:
    if kind == "eagle3":
        yield from list(other_architecture(files, specforge.ARCHITECTURE)) or _of_eagle3(files, head)
    elif kind == "eagle1":
        yield from other_architecture(files, _EAGLE1_NAME)
    elif kind == "assistant":
        yield from other_architecture(files, *assistant.ARCHITECTURES.values())
    elif "speculators_model_type" in files.config:
        yield "It does not read speculators' format."
    elif kind != "mtp":
        if any(head.windows) and SLIDING not in files.layer_types:
            yield "It ignores use_swa."
        else:
            yield from differing_masks(head, files.config.get("is_causal"))
        yield from outside_dflash_config(files, head, *SIZES, *SCALARS)


def _of_eagle3(files: HeadFiles, head: Any) -> Iterator[str]:
    config, after_layers = files.config, [tap + 1 for tap in files.eagle_config.get(TAPS_KEY) or ()]
    yield from differing_taps(head, sorted(after_layers or default_taps(files.target_layers or 0)))
    if (count := config.get("num_aux_hidden_states") or len(after_layers) or 3) != len(head.taps):
        yield f"It sizes fc for {count} taps, not {len(head.taps)}."
    if head.cache_layers > 1 and "layers.1.hidden_norm.weight" not in files.shapes:
        yield "It normalises a later layer's input with hidden_norm, which this head lacks."
    if config.get("tie_word_embeddings"):
        yield "It takes the embedding for the output rows, since tie_word_embeddings is set."
    if "lm_head.weight" not in files.shapes and config.get("draft_vocab_size") is not None:
        yield "It borrows the target's output rows only if draft_vocab_size is null."


def scripts(deployment: Deployment) -> dict[str, str]:
    tree, head = deployment.tree, deployment.head
    levels = f"--speculative-num-steps {tree.depth} --speculative-eagle-topk {tree.width} "
    serve = serving_script(
        f"python -m sglang.launch_server --model-path {shlex.quote(deployment.target_name)}{deployment.revision_flag}",
        f'--speculative-algorithm {deployment.support.method} --speculative-draft-model-path "$PWD"',
        f"{'' if head.predicted_tokens else levels}--speculative-num-draft-tokens {tree.nodes}",
        *([f"--speculative-draft-window-size {head.reach[0]}"] if head.reach else []),
        *([f"--speculative-draft-sink-size {head.reach[1]}"] if head.reach and head.reach[1] else []),
    )
    return {"serve.sh": serve}
