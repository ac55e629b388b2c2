"""vLLM, as read in the source of 0.36.0."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from jspec.deploy.engines.scripts import Deployment, serving_script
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
from jspec.heads.formats import format_of
from jspec.heads.formats.reading import SLIDING, TAPS_KEY, HeadFiles

_UNTAPPED = "gemma3 gemma3_text glm4_moe glm4_moe_lite gpt2 mimo"
_ANY_TAPS, _INNER_TAPS = TapRule(first=0, after_last_layer=True, not_from=_UNTAPPED), TapRule(not_from=_UNTAPPED)
_LAYER = "sliding window, attention or MLP bias"
_SPECULATORS = f"{_LAYER}, window that is not causal, reduced vocabulary, own output rows, own embedding"
_EAGLE3 = "norm_before_residual, norm_before_fc, fc_norm, norm_output, several layers, own hidden size, q/k norm"
_DSPARK = "mix of sliding and full layers, Markov or confidence head with no shift"
_ANY_MASK = f"{_LAYER}, window that is not causal, mix of sliding and full layers, causal full layers"
_DFLASH2 = f"{_LAYER}, window that is not causal, own output rows, own embedding, shift with no Markov head"
SUPPORTS = (
    Support("eagle3", "eagle3", "speculators", f"{_SPECULATORS}, {_EAGLE3}", _ANY_TAPS),
    Support("eagle1", "eagle", "safeailab", "fc with no bias, own embedding"),  # It silently drops a bias.
    Support("dflash", "dflash", "speculators", f"{_SPECULATORS}, shift with no Markov head", _ANY_TAPS),
    Support("dflash", "dflash", "dflash", _ANY_MASK, _INNER_TAPS),
    Support("dflash2", "dflash", "speculators", _DFLASH2, _ANY_TAPS),
    Support("dflash2", "dflash", "dflash", ", ".join((_ANY_MASK, *SCALARS)), _INNER_TAPS),
    Support("dspark", "dspark", "speculators", f"{_SPECULATORS}, {_DSPARK}", _ANY_TAPS),
    Support("dspark", "dspark", "dflash", _ANY_MASK, _INNER_TAPS),
    Support("mtp", "mtp", "mtp", convention="vllm", target_tables=("model.embed_tokens", "lm_head")),
    Support("assistant", "mtp", "assistant"),
)
WITHOUT_MTP = ()
RUNS_OTHERWISE: dict[str, str] = {}


def misreadings(files: HeadFiles, head: Any, kind: str) -> Iterator[str]:
    config, format = files.config, format_of(files)
    if kind == "eagle3":
        yield from _of_eagle3(files, head, format)
    elif kind == "eagle1":
        yield from other_architecture(files, "LlamaForCausalLM", "EagleLlamaForCausalLM")
    elif kind in ("dflash", "dflash2") and format == "speculators":
        causal = not config.get("sliding_window_non_causal", True)
        if causal and not all(head.windows or [0]):
            yield "It makes the full layers causal too, since sliding_window_non_causal is false."
        else:
            yield from differing_masks(head, causal)
        if kind == "dflash2" and (missing := [key for key in SIZES if key not in config]):
            yield f"It has no default for {', '.join(missing)}."
    elif kind != "mtp" and format == "dflash":
        causal = config.get("is_causal", (config.get("dflash_config") or {}).get("causal"))
        yield from differing_masks(head, causal if SLIDING in files.layer_types else bool(causal))
        yield from outside_dflash_config(files, head, *SIZES, *SCALARS)
        if kind == "dflash":
            yield from other_architecture(files, "DFlashDraftModel")


def _of_eagle3(files: HeadFiles, head: Any, format: str) -> Iterator[str]:
    config, layer = files.config, files.layer_json
    after_layers = [tap + 1 for tap in layer.get("target_layer_ids") or ()] or files.eagle_config.get("layer_ids")
    yield from differing_taps(
        head, sorted(config.get(TAPS_KEY) or after_layers or default_taps(files.target_layers or 0))
    )
    count = layer.get("num_aux_hidden_states") or len(files.eagle_config.get(TAPS_KEY) or range(3))
    if count != len(head.taps):
        yield f"It sizes fc for {count} taps, not {len(head.taps)}."
    yield from differing_options(
        head,
        fc_norm=config.get("fc_norm"),
        norm_output=config.get("norm_output"),
        norm_before_fc=files.eagle_config.get("norm_before_fc", config.get("norm_before_fc")),
        norm_before_residual=config.get("norm_before_residual", format == "speculators"),
    )
    if "d2t" in files.shapes and head.lm_head.weight.shape[0] == head.target_sizes[1]:
        yield "It refuses d2t with a full vocabulary."
    if head.layer_config.qk_norm and format != "speculators" and "Qwen3" not in str(config.get("architectures")):
        yield "Its Llama layer has no q/k norm."
    if format == "specforge" and "layers.1.hidden_norm.weight" in files.shapes:
        yield "It normalises a later layer's input with input_layernorm, and jspec, as SGLang does, with hidden_norm."


def scripts(deployment: Deployment) -> dict[str, str]:
    drafting = {"method": deployment.support.method, "model": ".", "num_speculative_tokens": deployment.tree.depth}
    serve = serving_script(
        f"vllm serve {shlex.quote(deployment.target_name)}{deployment.revision_flag}",
        f"--speculative-config {shlex.quote(json.dumps(drafting))}",
        "--per-request-spec-decode-metrics detailed",  # For jspec bench --endpoint.
    )
    return {"serve.sh": serve}
