"""Rounds as plain data, and as text for a person."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jspec import decode
from jspec.common.pytrees import take_rows
from jspec.core.node_probs import NodeProbs
from jspec.decode import Decoder, Round, State


def trace_entry(info: Round, emitted: int) -> dict[str, Any]:
    """One row's round on the host, with only its valid nodes."""
    tree = info.tree
    valid = np.asarray(tree.valid)
    renumbered = np.cumsum(valid) - 1
    return {
        "tokens": tree.tokens[valid].tolist(),
        "parents": [-1, *renumbered[tree.parents[valid][1:]].tolist()],
        "scores": [round(score, 4) if math.isfinite(score) else None for score in tree.scores[valid].tolist()],
        "path": renumbered[info.path[:emitted]].tolist(),
        "emitted": info.emitted.tokens[:emitted].tolist(),
    }


def explain_step(decoder: Decoder, state: State, row: int = 0) -> tuple[State, str]:
    """Run one round without `jit`, so that `print` and a debugger work in your method, and draw its tree.

    Args:
        decoder: The method.
        state: From `prefill`, or from the round before.
        row: The row of the batch to draw.

    Returns:
        The next state, and the drawing. Stars mark the accepted path. `draft` is the drafter's probability of a
        token given its parent. `target` is the target's under the row's settings, or its plain softmax if they are
        greedy.
    """
    trees, _ = decode.propose(decoder, state)
    logits = decode.run_target(decoder, state.cache, trees)[0].logits
    probs_after = take_rows(NodeProbs(state.sequences, trees, logits).changed_by(decoder.logits_function), row)
    logits, greedy = probs_after.logits, probs_after.row.sampling.temperature == 0
    state, info = decode.step(decoder, state)
    info = jax.device_get(take_rows(info, row))
    tree, count, tokenizer = info.tree, int(info.emitted.count), decoder.target.origin.tokenizer

    def show(tokens: Any) -> str:
        return " ".join(repr(tokenizer.piece(int(token))) if tokenizer else str(token) for token in tokens)

    def lines_below(parent: Any, indent: str) -> Iterator[str]:
        children = np.flatnonzero(tree.children(parent))
        for child in children:
            last = child == children[-1]
            target = (jax.nn.softmax(logits[parent]) if greedy else probs_after(parent))[tree.tokens[child]]
            star = "*" if child in info.path[:count] else " "
            label = f"{indent}{'└─' if last else '├─'}{star}{show([tree.tokens[child]])}"
            yield f"{label:<40} draft {np.exp(tree.scores[child] - tree.scores[parent]):.3f}  target {target:.3f}"
            yield from lines_below(child, indent + ("   " if last else "│  "))

    return state, "\n".join(
        [show(tree.tokens[:1]), *lines_below(0, ""), f"emitted: {show(info.emitted.tokens[:count])}"]
    )
