"""Rank a drafter's choices with the noise that the target will sample with (Daliri et al., 2024, arXiv:2408.07978).

The target draws the token with the largest logit + temperature x noise. A drafter adds the same term to its own
logits, so one that is the target ranks the drawn token first. Nothing is fitted, and at temperature 0 nothing changes.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.core.sampling import Sampling, only_if, token_noise, truncate
from jspec.core.tree import TreeShape

Tokens = Int[Array, "C"] | Int[Array, "W C"]
Depth = Int[Array, ""] | Int[Array, "W"] | int


def is_coupled(shape: TreeShape, sampling: Sampling | None) -> bool:
    """Only the round knows the noise, so a `propose` that is called directly does not couple."""
    return shape.coupled and sampling is not None and sampling.noise is not None


def coupled_logits(logits: Float[Array, "W C"], sampling: Sampling, tokens: Tokens, depth: Depth) -> Array:
    """One row's logits for `tokens` that will stand at `depth`, with the target's noise added."""

    def perturb(logits: Array) -> Array:
        return _perturbed(logits, _noise_of(tokens, depth, sampling), sampling)

    return only_if("sampled", sampling.temperature > 0, perturb, logits)


def coupled_log_probs(log_probs: Float[Array, "W C"], sampling: Sampling, tokens: Tokens, depth: Depth) -> Array:
    """As `coupled_logits`, but normalised, for choices whose probabilities may add up to less than 1."""

    def perturb(log_probs: Array) -> Array:
        # Whatever the choices do not cover competes too, with the noise's mean.
        rest = jnp.log(jnp.maximum(-jnp.expm1(jax.nn.logsumexp(log_probs, axis=-1, keepdims=True)), 1e-30))
        noise = jnp.pad(_noise_of(tokens, depth, sampling), ((0, 0), (0, 1)), constant_values=jnp.euler_gamma)
        return jax.nn.log_softmax(_perturbed(jnp.concatenate([log_probs, rest], axis=-1), noise, sampling))[:, :-1]

    return only_if("sampled", sampling.temperature > 0, perturb, log_probs)


def _noise_of(tokens: Tokens, depth: Depth, sampling: Sampling) -> Array:
    noise = sampling.noise
    assert noise is not None
    at_position = partial(token_noise, noise.key, vocab_size=noise.vocab_size)
    by_depth = jax.vmap(at_position)(noise.root_position + jnp.atleast_1d(depth))
    return jnp.take_along_axis(by_depth, jnp.atleast_2d(tokens), axis=-1, mode="clip")


def _perturbed(logits: Float[Array, "W C"], noise: Array, sampling: Sampling) -> Array:
    def demote_cut_tokens(noisy: Array) -> Array:
        """The target never draws a token that top-k or top-p cuts. It may cut others than the drafter does, though,
        so these stay as choices, behind the best that is kept.
        """
        gaps = logits - logits.max(axis=-1, keepdims=True)
        probs = jax.nn.softmax(gaps / jnp.maximum(sampling.temperature, 1e-30))
        kept = jax.vmap(lambda row: truncate(row, sampling))(probs) > 0
        best = jnp.where(kept, noisy, -jnp.inf).max(axis=-1, keepdims=True)
        return jnp.where(kept, noisy, jnp.minimum(noisy, best + gaps))

    cuts = (sampling.top_k > 0) | (sampling.top_p < 1)
    return only_if("top_p", cuts, demote_cut_tokens, logits + sampling.temperature * noise)
