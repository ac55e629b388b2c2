"""A user's own step in the pipeline from logits to a token."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.common.errors import require
from jspec.common.pytrees import Record
from jspec.core.sequences import Sequences
from jspec.core.tree import Tree


class NodeText(Record):
    """The text that a node ends: the prompt, the reply so far, and the node's own path."""

    tokens: Int[Array, "S"]
    """[S], those tokens in order, and then -1."""
    length: Int[Array, ""]
    """How many there are. The last is `tokens[length - 1]`."""
    prompt_length: Int[Array, ""]
    """How many of them are the prompt's."""
    end_tokens: Int[Array, "E"]
    """[E], the ids that end this request's reply, and then -1."""


class LogitsFunction:
    """Changes the target's logits before the request's sampling settings apply. Subclass it, and define `__call__`,
    if you need options or arrays. Otherwise a plain function of `logits` and `text` will do.

    As a plug-in, its `__init__` may take `target`, and a `config` that is annotated with a dataclass. Arrays among its
    attributes are passed to `jit` as arguments.
    """

    def __call__(self, logits: Float[Array, "V"], text: NodeText) -> Float[Array, "V"]:
        """The logits [V] of the token after `text`, from the target's `logits` [V]. It runs under `jit` and `vmap`,
        also for guesses that it has ruled out. Minus infinity rules a token out.
        """
        raise NotImplementedError


class PlainFunction(LogitsFunction):
    def __init__(self, function: Callable[[Array, NodeText], Array]):
        self.function = function

    def __call__(self, logits: Array, text: NodeText) -> Array:
        return self.function(logits, text)


def at_every_node(function: LogitsFunction, row: Sequences, tree: Tree, logits: Float[Array, "N V"]) -> Array:
    """One row's logits after `function`."""
    depths = tree.depths()

    def at_node(logits: Array, on_path: Array, depth: Array) -> Array:
        places = jnp.where(on_path, row.length - 1 + depths, len(row.tokens))
        tokens = row.tokens.at[places].set(tree.tokens, mode="drop")
        return changed_logits(function, logits, NodeText(tokens, row.length + depth, row.prompt_length, row.end_tokens))

    return jax.vmap(at_node)(logits, tree.ancestors(), depths)


def changed_logits(function: LogitsFunction, logits: Float[Array, "V"], text: NodeText) -> Float[Array, "V"]:
    """Always a distribution's logits, since a verifier also reads those after guesses that were ruled out."""
    changed: Any = function(logits, text)
    shape = getattr(changed, "shape", None)
    require(
        shape == logits.shape and jnp.issubdtype(changed.dtype, jnp.floating),
        f"The logits function must return floats of shape {logits.shape}, not {changed if shape is None else shape}.",
    )
    changed = jnp.nan_to_num(changed.astype(logits.dtype), nan=-jnp.inf, neginf=-jnp.inf)
    can_end = (jnp.arange(len(logits))[:, None] == text.end_tokens).any(axis=1) | (text.end_tokens < 0).all()
    return jnp.where(changed.max() > -jnp.inf, changed, jnp.where(can_end, logits, -jnp.inf))
