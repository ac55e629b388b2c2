"""Rank a drafter's choices with the noise that the target will sample with (Daliri et al., 2024, arXiv:2408.07978)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.core.sampling import Sampling, only_if, token_noise

# The target draws the token with the most log-probability plus noise. A drafter is unsure of the first and sure of the
# second. These weights were fitted by experiments/coupling.py.
DRAFT_WEIGHT, NOISE_WEIGHT = 1.2, 0.95


def coupled_log_probs(
    log_probs: Float[Array, "W C"], tokens: Int[Array, "W C"], sampling: Sampling, depth: Int[Array, ""]
) -> Float[Array, "W C"]:
    """For one row, the log of the chance that the target draws each choice, now that its noise is known."""
    noise = sampling.noise
    assert noise is not None

    def with_noise(log_probs: Array) -> Array:
        gumbel = token_noise(noise.key, noise.root_position + depth, noise.vocab_size)[tokens]
        # Whatever the choices do not cover competes too, with the noise's mean.
        rest = jnp.log(jnp.maximum(-jnp.expm1(jax.nn.logsumexp(log_probs, axis=-1, keepdims=True)), 1e-30))
        gumbel = jnp.pad(gumbel, ((0, 0), (0, 1)), constant_values=jnp.euler_gamma)
        tempered = jnp.concatenate([log_probs, rest], axis=-1) / jnp.maximum(sampling.temperature, 1e-3)
        return jax.nn.log_softmax(DRAFT_WEIGHT * tempered + NOISE_WEIGHT * gumbel)[:, :-1]

    return only_if("sampled", sampling.temperature > 0, with_noise, log_probs)
