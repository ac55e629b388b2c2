"""Write a head for other tools, or refuse one that their format cannot express."""

import contextlib
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jspec.errors import JspecError, require, unknown
from jspec.files import PathLike, write_json, write_text
from jspec.models.eagle import Eagle1, Eagle3, default_taps
from jspec.models.head import Borrowed, Head
from jspec.models.head_files import head_tensors
from jspec.models.head_formats import EXPORT_MARK, SPECFORGE_ARCHITECTURE, SPECULATORS_FLAGS, TAPS_KEY, safeailab_config
from jspec.models.model import Model
from jspec.models.weights import WEIGHTS_FILE, write_tensors

FormatName = Literal["safeailab", "specforge", "speculators"]
_READERS = {
    "safeailab": "SafeAILab's EAGLE",
    "specforge": "SpecForge and SGLang",
    "speculators": "speculators and vLLM",
}


def export_head(head: Head, target: Model, format: FormatName, out: PathLike) -> None:
    """Write config.json, model.safetensors and a model card into `out`, which must be new or empty."""
    if format not in _READERS:
        raise unknown("format", format, _READERS)
    head.check_fits(target)
    if obstacles := _obstacles(head, target, format):
        others = [name for name in _READERS if not _obstacles(head, target, name)]
        way_out = f"Use the format {' or '.join(others)}." if others else "No other format can either."
        raise JspecError(f"The format {format} cannot express this head's {', '.join(obstacles)}. {way_out}")
    out = Path(out)
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} is not empty. Use a new folder.")

    config, tensors = safeailab_config(head), head_tensors(head, with_output_rows=isinstance(head, Eagle3))
    if isinstance(head, Eagle3):
        if head.vocabulary is None and format != "speculators":  # Their loaders expect both, even so.
            tensors |= {"d2t": np.zeros(target.vocab_size, np.int64), "t2d": np.ones(target.vocab_size, bool)}
        if format == "specforge":
            config = _specforge_config(head)
        elif format == "speculators":
            config = _speculators_config(head, target)
            tensors = {_numbered_layer(name): tensor for name, tensor in tensors.items()}
            # Under transformers 5, speculators can leave a missing embedding uninitialised.
            tensors["embed_tokens.weight"] = np.asarray(head.embed_tokens.weight[...])
    try:
        write_tensors(out / WEIGHTS_FILE, tensors)
        write_text(out / "README.md", _model_card(head, target, format))
        write_json(out / "config.json", config | {"torch_dtype": tensors["fc.weight"].dtype.name})
    except BaseException:
        for name in (WEIGHTS_FILE, "README.md"):  # The folder must be empty for the next try.
            with contextlib.suppress(OSError):
                (out / name).unlink()
        raise


def _numbered_layer(name: str) -> str:
    name = re.sub(r"^later_layers\.(\d+)", lambda found: f"layers.{int(found[1]) + 1}", name)
    return name.replace("midlayer.", "layers.0.")


def _specforge_config(head: Eagle3) -> dict[str, Any]:
    return safeailab_config(head) | {
        "architectures": [SPECFORGE_ARCHITECTURE],
        "eagle_config": {TAPS_KEY: [tap - 1 for tap in head.taps]},
        TAPS_KEY: list(head.taps),  # vLLM reads only this one.
        "fc_norm": head.config.fc_norm,
    }


def _obstacles(head: Head, target: Model, format: str) -> list[str]:
    layer = head.layer_config
    checks = {
        "head size": format == "safeailab" and layer.head_size * layer.heads != layer.hidden_size,
        "RoPE scaling": format == "safeailab" and layer.rope.kind != "default",
        "q/k norm": format != "speculators" and layer.qk_norm,
        "attention bias": layer.qkv_bias and (format == "specforge" or (type(head) is Eagle1) == layer.output_bias),
        "own embedding": format == "specforge" and not isinstance(head.embed_tokens.weight, Borrowed),
    }
    if type(head) is Eagle1:
        checks["EAGLE-1 architecture"] = format != "safeailab"
        checks[f"reduced vocabulary (train it with draft_vocab {target.vocab_size})"] = head.vocabulary is not None
    elif type(head) is Eagle3:
        allowed = {"safeailab": (), "specforge": ("fc_norm",), "speculators": SPECULATORS_FLAGS}[format]
        checks |= {flag: getattr(head.config, flag) and flag not in allowed for flag in SPECULATORS_FLAGS}
        checks["two norms before fc"] = head.config.fc_norm and head.config.norm_before_fc
        checks["norm_logits=False"] = not head.config.norm_logits  # The servers always apply the final norm.
        checks["several layers"] = head.cache_layers > 1 and format != "speculators"
        checks["sliding window"] = len({*head.windows} - {0}) > (format == "speculators")
        checks[f"taps {list(head.taps)}"] = not _can_tap(format, head.taps, len(target.layers))
    else:
        checks["own architecture"] = True
    return [name for name, blocks in checks.items() if blocks]


def _can_tap(format: str, taps: tuple[int, ...], layers: int) -> bool:
    if format == "safeailab":
        return taps == default_taps(layers) and list(taps) == sorted(set(taps))
    # The servers collect each layer once, in layer order.
    allowed = range(layers + 1) if format == "speculators" else range(1, layers) if len(taps) == 3 else range(0)
    return list(taps) == [tap for tap in allowed if tap in taps]


def _speculators_config(head: Eagle3, target: Model) -> dict[str, Any]:
    layer = safeailab_config(head)
    outer = {key: layer.pop(key, None) for key in ("draft_vocab_size", "target_hidden_size")}
    outer["target_hidden_size"] = target.hidden_size
    if len(head.taps) != 3:
        layer["num_aux_hidden_states"] = len(head.taps)  # vLLM sizes fc by this.
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return outer | {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {
                "name_or_path": target.origin.name.partition("@")[0],
                "architectures": list(target.origin.architectures),
            },
        },
        "transformer_layer_config": layer,
        TAPS_KEY: list(head.taps),
        **{flag: getattr(head.config, flag) for flag in SPECULATORS_FLAGS},
    }


def _model_card(head: Head, target: Model, format: str) -> str:
    training = head.notes.get("training", {})
    facts = {
        "Format": f"{format}, read by {_READERS[format]}",
        "Target revision": target.origin.revision,
        "Taps (layers whose input is read)": list(head.taps),
        "Draft vocabulary": f"{len(head.token_ids())} of {target.vocab_size} tokens",
        **{
            f"Training {key}": training.get(key)
            for key in ("steps", "batch_tokens", "unroll", "optimizer", "learning_rate", "seed")
        },
    }
    kind = "EAGLE-1" if isinstance(head, Eagle1) else "EAGLE-3"
    listed = "".join(f"- {name}: {value}\n" for name, value in facts.items() if value is not None)
    return (
        f"---\ntags:\n- speculative-decoding\n- {kind.lower().replace('-', '')}\n---\n\n"
        f"# {kind} draft head for `{target.origin.name}`\n\n"
        f"{EXPORT_MARK}. It drafts for that target and generates nothing by itself.\n\n{listed}"
    )
