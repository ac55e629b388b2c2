"""What sets a head apart from the plainest of its kind. A format or an engine may lack such a feature."""

from typing import Any

from jspec.heads.assistant import Assistant
from jspec.heads.block import SCALARS, BlockHead, DSpark
from jspec.heads.dflash2 import DFlash2
from jspec.heads.eagle import Eagle1, Eagle3
from jspec.heads.formats.eagle3 import NORM_FLAGS
from jspec.heads.head import Borrowed, Head
from jspec.heads.mtp import Mtp


def kind_of(head: Head) -> str | None:
    """The architecture that other tools take it for. None for a user's own, even if it subclasses a built-in one."""
    if isinstance(head, BlockHead) and type(head) in (BlockHead, DSpark):
        return "dspark" if head.config.markov_rank or head.config.confidence else "dflash"
    kinds: dict[type, str] = {
        Eagle1: "eagle1",
        Eagle3: "eagle3",
        DFlash2: "dflash2",
        Mtp: "mtp",
        Assistant: "assistant",
    }
    return kinds.get(type(head))


def features_of(head: Any) -> list[str]:
    """For an EAGLE head, a block head or an assistant."""
    if isinstance(head, Assistant):
        found = {
            "reduced vocabulary": head.vocabulary is not None,
            "last layer that slides": head.config.layer_types[-1] != "full_attention",
        }
        return [feature for feature, is_there in found.items() if is_there]
    config, layer, kind = head.config, head.layer_config, kind_of(head)
    has_own_size = layer.hidden_size != head.target_sizes[0]
    found = {
        "reduced vocabulary": head.vocabulary is not None,
        "own embedding": not isinstance(head.embed_tokens.weight, Borrowed) and not has_own_size,
        "own hidden size": has_own_size,
        "sliding window": any(head.windows),
        "windows of several sizes": len({*head.windows} - {0}) > 1,
        "attention or MLP bias": layer.output_bias or layer.mlp_bias,
        "q/k/v bias": layer.qkv_bias and not layer.output_bias,
        "RoPE on part of each head": layer.rope.fraction != 1,
        "RoPE scaling": layer.rope.kind != "default",
        "head size": layer.head_size * layer.heads != layer.hidden_size,
        "q/k norm": layer.qk_norm and not isinstance(head, BlockHead),
    }
    if kind == "eagle3":
        found |= {flag: getattr(config, flag) for flag in NORM_FLAGS} | {
            "two norms before fc": config.fc_norm and config.norm_before_fc,
            "norm_logits=False": not config.norm_logits,
            "several layers": config.layers > 1,
        }
    elif isinstance(head, BlockHead):
        is_causal = [head.is_causal(index) for index, window in enumerate(head.windows) if window]
        found |= {name: getattr(config, name) for name in SCALARS} | {
            "sliding window": any(is_causal),
            "window that is not causal": not all(is_causal),
            "own output rows": not isinstance(head.lm_head.weight, Borrowed),
            "mix of sliding and full layers": any(is_causal) and not all(head.windows),
            "causal full layers": config.causal,
            "Markov or confidence head with no shift": kind == "dspark" and not config.shifted,
            "shift with no Markov head": kind != "dspark" and config.shifted,
            "confidence head with no Markov head": config.confidence and not config.markov_rank,
        }
    else:
        found["bias in fc" if config.bias else "fc with no bias"] = True
    return [feature for feature, is_there in found.items() if is_there]
