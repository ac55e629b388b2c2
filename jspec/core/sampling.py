"""From logits to a distribution to a token, for one sequence. Callers batch with `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.common.pytrees import Record
from jspec.core.control_flow import ControlFlow, repeat
from pallas_kernels.top_k import argmax

# Separate streams of a sample's key, so that no noise is used twice.
_TOKEN_STREAM, _DRAFT_STREAM, _TEST_STREAM = range(3)


class Sampling(Record):
    """Each row's sampling settings. They are arrays, so changing them compiles nothing."""

    temperature: Float[Array, "*B"]
    """0 is greedy."""
    top_k: Int[Array, "*B"]
    """0 is off."""
    top_p: Float[Array, "*B"]
    """1 is off."""
    repetition_penalty: Float[Array, "*B"]
    """1 is off."""


@jax.custom_batching.custom_vmap
def any_row(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag`, or under `vmap` whether any row sets it.

    `vmap` runs both sides of a `cond` on a batched flag. On this one it still skips a side.
    """
    return flag


@any_row.def_vmap
def _any_row_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_row(flags.any()), False


def only_if(name: str, needed: Array, change: Callable[[Array], Array], value: Array) -> Array:
    """`change(value)` in rows that need it, at no cost if none does. A profile shows it as `if_NAME`."""
    with jax.named_scope(f"if_{name}"):
        return lax.cond(any_row(needed), lambda: jnp.where(needed, change(value), value), lambda: value)


def penalise(logits: Float[Array, "V"], context: Int[Array, "S"], sampling: Sampling) -> Float[Array, "V"]:
    """Apply the repetition penalty to the tokens in `context`, whose negative entries are padding."""

    def apply(logits: Array) -> Array:
        seen = jnp.zeros(logits.shape, bool).at[context].set(True, mode="drop", wrap_negative_indices=False)
        penalty = sampling.repetition_penalty
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    return only_if("penalty", sampling.repetition_penalty != 1, apply, logits)


def distribution(logits: Float[Array, "V"], sampling: Sampling, form: ControlFlow) -> Float[Array, "V"]:
    """Apply temperature, top-k and top-p, in that order. Temperature 0 gives a point mass."""

    def tempered(_: Array) -> Array:
        return sampled_probs(logits, sampling, form)

    return only_if("sampled", sampling.temperature > 0, tempered, jax.nn.one_hot(argmax(logits), logits.shape[0]))


def sampled_probs(logits: Float[Array, "V"], sampling: Sampling, form: ControlFlow) -> Float[Array, "V"]:
    """`distribution`, for a row whose temperature is known to be above 0."""
    probs = jax.nn.softmax((logits - logits.max()) / jnp.maximum(sampling.temperature, 1e-30))
    top_k, top_p = sampling.top_k, sampling.top_p
    probs = only_if("top_k", top_k > 0, lambda p: _keep_likeliest(p, jnp.ones_like(p), top_k, form), probs)
    return only_if("top_p", top_p < 1, lambda p: _keep_likeliest(p, p, top_p, form), probs)


def _keep_likeliest(probs: Array, weights: Array, enough: Array, form: ControlFlow) -> Array:
    """Keep the fewest likeliest tokens whose weights reach `enough`, and any tied with the last.

    Probabilities are ordered as their 30 bits are, so the cut-off is found one digit at a time. That is
    exact, takes `enough` as data, and is far cheaper than a sort. A GPU does better with few, large digits.
    """
    bits, digit_bits = lax.bitcast_convert_type(probs, jnp.int32), 5 if form == "unrolled" else 1

    def add_digit(cutoff: Array, index: Array) -> tuple[Array, None]:
        higher = cutoff | (jnp.arange(1, 1 << digit_bits) << (30 - digit_bits * index))
        reaches = jnp.where(bits >= higher[:, None], weights, 0).sum(axis=1) >= enough
        return jnp.where(reaches, higher, cutoff).max(), None

    kept = jnp.where(bits >= repeat(add_digit, jnp.int32(0), 1, 30 // digit_bits + 1, form)[0], probs, 0)
    return kept / kept.sum()


def draw(key: UInt32[Array, "2"], position: Int[Array, ""], probs: Float[Array, "V"]) -> Int[Array, ""]:
    """Draw a token by the Gumbel-max trick, inside a verifier.

    The noise depends only on the key and the position, so any route to a position draws the same token from the same
    logits. A verifier must therefore emit what it draws, or its text is biased.

    Args:
        key: [2], the sample's key.
        position: Where the new token will stand in the sequence.
        probs: [V], which need not add up to 1.

    Returns:
        The token's id.
    """

    def perturb(probs: Array) -> Array:
        return jnp.log(probs) + token_noise(key, position, len(probs))

    return argmax(only_if("sampled", probs.max() < probs.sum(), perturb, probs))


def token_noise(key: UInt32[Array, "2"], position: Int[Array, ""], vocab_size: int) -> Float[Array, "V"]:
    return jax.random.gumbel(_stream(key, _TOKEN_STREAM, position), (vocab_size,), mode="low")


def uniform(key: UInt32[Array, "2"], position: Int[Array, ""], node: Int[Array, ""]) -> Float[Array, ""]:
    """A random number for an accept test, independent of the noise of `draw`.

    Args:
        key: [2], the sample's key.
        position: That of the tree's root.
        node: The node that is being tested. Each has a number of its own.

    Returns:
        A number from 0 up to 1.
    """
    return jax.random.uniform(jax.random.fold_in(_stream(key, _TEST_STREAM, position), node))


def draft_key(key: UInt32[Array, "2"], position: Int[Array, ""]) -> UInt32[Array, "2"]:
    """The key for drafting the tree rooted at `position`."""
    return _stream(key, _DRAFT_STREAM, position)


def _stream(key: Array, stream: int, position: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, stream), position)
