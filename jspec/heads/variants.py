"""The usual other ways to read a head's files. Each is a copy of the head with one thing changed."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.core.protocols import FINAL_TAP, Taps
from jspec.heads.block import BlockHead
from jspec.heads.eagle import Eagle3
from jspec.heads.head import Fixed, Head
from jspec.heads.mtp import Mtp
from jspec.models.attention import Attention
from jspec.models.outline import Outline
from jspec.models.parts import RMSNorm
from jspec.models.rope import Rope
from jspec.models.weights import named_variables

# What a config that states none gets, Qwen's, and that of jspec's wired heads. The target's is tried too.
USUAL_BASES = (1e4, 1e6, 1e9)
_NO_KEY = "No key of its config can say so, so train it again with the present reading."


@dataclass(frozen=True)
class Variant:
    name: str
    head: Any
    remedy: str  # How to change the head's files so that they are read in this way.


def variants_of(head: Head, target: Outline) -> Iterator[Variant]:
    if head.drafter_name == "assistant":  # What it reads follows from the target, and is checked as it loads.
        return
    for kind in (_taps, _norms, _rope, _interleaving, _block, _mtp, _vocabulary):
        yield from kind(head, target)


def changed(head: Head, **changes: Any) -> Any:
    """A copy that shares the weights, with these attributes and options changed."""
    copy: Any = jax.tree.map(lambda array: array, head)
    options = getattr(getattr(head, "config", None), "__dataclass_fields__", {})
    for name, value in changes.items():
        if name in options:
            copy.config = replace(copy.config, **{name: value})
        if name not in options or name in ("taps", "windows"):  # A head keeps these two beside its config as well.
            setattr(copy, name, value)
    return copy


def _taps(head: Head, target: Outline) -> Iterator[Variant]:
    taps, last = tuple(head.taps), len(target.layers)
    remedies: dict[tuple[str, Taps], str] = {}
    if FINAL_TAP in taps or last in taps:
        swapped = tuple({FINAL_TAP: last, last: FINAL_TAP}.get(tap, tap) for tap in taps)
        side = "before" if FINAL_TAP in taps else "after"
        remedies[f"last state {side} the final norm", swapped] = (
            "Try the other --drafter.convention." if isinstance(head, Mtp) else _NO_KEY
        )
    for step, name in ((1, "taps one layer later"), (-1, "taps one layer earlier")):
        moved = tuple(tap if tap == FINAL_TAP else min(max(tap + step, 0), last) for tap in taps)
        remedies[name, moved] = "Some tools number a layer's input, and others its output. " + _set_taps(taps, moved)
    orders = itertools.permutations(taps) if len(taps) <= 3 else (taps[::-1], tuple(sorted(taps)))
    for order in orders:
        remedies["taps in another order", order] = (
            f"{_set_taps(taps, order)} Servers sort the taps, so for them reorder the column blocks of fc.weight."
        )
    for (name, other), remedy in remedies.items():
        if other != taps:
            yield Variant(f"{name}: {list(other)}", changed(head, taps=other), remedy)


def _set_taps(taps: Taps, other: Taps) -> str:
    return (
        f"Change the layers in config.json, which jspec reads as {list(taps)}, so that `jspec check` shows "
        f"{list(other)}. Their key is taps, eagle_aux_hidden_state_layer_ids or target_layer_ids."
    )


def _norms(head: Head, target: Outline) -> Iterator[Variant]:
    if not isinstance(head, Eagle3):
        return
    config, size, eps = head.config, target.hidden_size, head.layer_config.norm_eps

    def flipped(flag: str, tensors: str = "") -> Variant:
        value = not getattr(config, flag)
        remedy = f"Set {flag} to {json.dumps(value)} in config.json."
        if tensors:
            remedy += f" Add {tensors}, filled with ones." if value else f" Delete {tensors}."
        return Variant(f"{flag} {'on' if value else 'off'}", changed(head, **{flag: value}), remedy)

    yield flipped("norm_before_residual")
    yield flipped("norm_output")
    if not config.norm_output:  # That implies it.
        yield flipped("norm_logits")
    whole = flipped("norm_before_fc", "the tensor input_norm.weight")
    whole.head.input_norm = nnx.data(None if config.norm_before_fc else RMSNorm(len(head.taps) * size, eps))
    yield whole
    each = flipped("fc_norm", "the tensors fc_norm.N.weight")
    each.head.fc_norm = nnx.List([] if config.fc_norm else [RMSNorm(size, eps) for _ in head.taps])
    yield each


def _attentions(head: Head) -> list[Attention]:
    return [module for _, module in nnx.iter_modules(head) if isinstance(module, Attention)]


def _rope(head: Head, target: Outline) -> Iterator[Variant]:
    if not (attentions := _attentions(head)):
        return
    own, theirs = attentions[0].config.rope, target.layer_config.rope
    names = {replace(own, theta=base): f"RoPE base {base:g}" for base in (*USUAL_BASES, theirs.theta)}
    names.setdefault(Rope(own.theta, fraction=own.fraction), "RoPE with no scaling")
    names.setdefault(replace(own, fraction=1.0), "RoPE on whole heads")
    names.setdefault(replace(theirs, theta=own.theta), "RoPE scaled as the target's")
    for rope, name in names.items():
        if rope != own:
            copy = changed(head, layer_config=replace(head.layer_config, rope=rope))
            for attention in _attentions(copy):
                attention.config = replace(attention.config, rope=rope)
            yield Variant(name, copy, _set_rope(head, own, rope))


def _set_rope(head: Head, own: Rope, other: Rope) -> str:
    if isinstance(head, Mtp):
        return f"An MTP layer has its target's RoPE. {_NO_KEY}"
    old, new = ({"partial_rotary_factor": 1} | rope.to_json() for rope in (own, other))
    keys = {key: value for key, value in new.items() if value != old[key]}
    return f"Set {json.dumps(keys)[1:-1]} in config.json, or the same in its rope_parameters."


def _interleaving(head: Head, target: Outline) -> Iterator[Variant]:
    """jspec rotates channel i with i + D / 2. A head that pairs 2i with 2i + 1 only needs its rows in another order."""
    if not _attentions(head):
        return
    remedy = "The rows of q_proj and k_proj must be reordered. In Python, save_head writes this reading's `head`."
    for name, undo in (("RoPE on neighbouring channels", False), ("RoPE's channels reordered once too often", True)):
        copy = changed(head)
        for attention in _attentions(copy):
            size = int(attention.config.head_size * attention.config.rope.fraction)
            order = np.arange(size).reshape(-1, 2).T.ravel()
            _reorder_channels(attention, np.argsort(order) if undo else order)
        yield Variant(name, copy, remedy)


def _reorder_channels(attention: Attention, order: np.ndarray) -> None:
    """Put the first channels of each query and key in this `order`."""
    config = attention.config
    parts = {
        attention.q_proj: config.heads,
        attention.k_proj: config.kv_heads,
        attention.q_norm: 1,
        attention.k_norm: 1,
    }
    for part, heads in parts.items():
        for variable in named_variables(part).values() if part else ():
            by_head = variable[...].reshape(heads, -1, *variable.shape[1:])
            variable.set_value(by_head.at[:, : len(order)].set(by_head[:, order]).reshape(variable.shape))


def _block(head: Head, target: Outline) -> Iterator[Variant]:
    if not isinstance(head, BlockHead):
        return
    config = head.config
    if not (head.windows and all(head.windows)):  # Otherwise the next variant is the same.
        name = "block attends both ways" if config.causal else "block is causal"
        remedy = f"Set causal, or is_causal, to {json.dumps(not config.causal)} in config.json."
        yield Variant(name, changed(head, causal=not config.causal), remedy)
    if any(head.windows):
        is_causal = config.causal or config.causal_windows is not False
        name = "sliding layers attend both ways" if is_causal else "sliding layers are causal"
        remedy = (
            "Set is_causal to false, or sliding_window_non_causal to true, in config.json."
            if is_causal
            else "Delete is_causal, or set sliding_window_non_causal to false, in config.json."
        ) + f" In jspec's own format, set causal_windows to {json.dumps(not is_causal)}."
        yield Variant(name, changed(head, causal=False, causal_windows=not is_causal), remedy)
        remedy = "Delete sliding_window, layer_types and windows from config.json."
        yield Variant("no sliding window", changed(head, windows=()), remedy)
    if predicted := config.block_size - config.shifted:
        name = "slots predict their own token" if config.shifted else "slots predict the next token"
        remedy = f"Set sample_from_anchor, or shifted, to {json.dumps(not config.shifted)} in config.json."
        yield Variant(name, changed(head, shifted=not config.shifted, predicted_tokens=predicted), remedy)
    special = target.origin.tokenizer.special_tokens if target.origin.tokenizer else {}
    for token in sorted({0, *(id for text, id in special.items() if "mask" in text.lower())} - {config.mask_token}):
        remedy = f"Set mask_token_id, or mask_token, to {token} in config.json."
        yield Variant(f"mask token {token}", changed(head, mask_token=token), remedy)


def _mtp(head: Head, target: Outline) -> Iterator[Variant]:
    if isinstance(head, Mtp):
        remedy = "Swap the two halves of the columns of its fc.weight, which some checkpoints call eh_proj."
        yield Variant("embedding and state swapped", changed(head, hidden_first=not head.hidden_first), remedy)
        name = f"first embedding {'kept' if head.zero_first else 'zeroed'}"
        yield Variant(name, changed(head, zero_first=not head.zero_first), "Try the other --drafter.convention.")


def _vocabulary(head: Head, target: Outline) -> Iterator[Variant]:
    """Every format stores the map as offsets: column i is the token i + d2t[i]."""
    ids = np.asarray(head.token_ids())
    columns = np.arange(len(ids))
    if (ids == columns).all():
        return
    for name, other, remedy in (
        ("vocabulary map holds ids", ids - columns, "Subtract i from entry i of d2t, which must hold offsets."),
        ("no vocabulary map", columns, "Fill d2t with zeros, and delete t2d."),
    ):
        yield Variant(name, changed(head, vocabulary=Fixed(jnp.asarray(other, jnp.int32))), remedy)
