"""Rank a drafter's choices with the noise that the target will sample with (Daliri et al., 2024, arXiv:2408.07978).

The target draws the token with the largest logit + temperature x noise. A drafter adds the same term to its own
logits, so one that is the target ranks the drawn token first. Nothing is fitted, and at temperature 0 nothing changes.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jspec.common.pytrees import Record, static
from jspec.core.control_flow import ControlFlow
from jspec.core.sampling import Sampling, only_if, sampled_probs, token_noise

Tokens = Int[Array, "C"] | Int[Array, "W C"]
Depth = Int[Array, ""] | Int[Array, "W"] | int


class Noise(Record):
    """The noise that the target will draw each row's next tokens with. Its methods take one row, so `vmap` them."""

    key: UInt32[Array, "*B 2"]
    root_position: Int[Array, "*B"]
    sampling: Sampling
    vocab_size: int = static()
    control_flow: ControlFlow = static()

    def add_to_logits(self, logits: Float[Array, "W C"], tokens: Tokens, depth: Depth) -> Array:
        """The logits of `tokens` that will stand at `depth`, with the noise added."""

        def perturb(logits: Array) -> Array:
            return self._perturbed(logits, self._of(tokens, depth))

        return only_if("sampled", self.sampling.temperature > 0, perturb, logits)

    def add_to_log_probs(self, log_probs: Float[Array, "W C"], tokens: Tokens, depth: Depth) -> Array:
        """As `add_to_logits`, but normalised, for choices whose probabilities may add up to less than 1."""

        def perturb(log_probs: Array) -> Array:
            # Whatever the choices do not cover competes too, with the noise's mean.
            rest = jnp.log(jnp.maximum(-jnp.expm1(jax.nn.logsumexp(log_probs, axis=-1, keepdims=True)), 1e-30))
            noise = jnp.pad(self._of(tokens, depth), ((0, 0), (0, 1)), constant_values=jnp.euler_gamma)
            return jax.nn.log_softmax(self._perturbed(jnp.concatenate([log_probs, rest], axis=-1), noise))[:, :-1]

        return only_if("sampled", self.sampling.temperature > 0, perturb, log_probs)

    def luck(self, depth: Depth, power: float) -> Float[Array, "V"]:
        """How much the noise at `depth` favours each token, to a `power` below 1. It is 1 on average, or if greedy."""

        def of_noise(_: Array) -> Array:
            noise = token_noise(self.key, jnp.asarray(self.root_position + depth), self.vocab_size)
            return jnp.exp(power * noise) / math.gamma(1 - power)

        return only_if("sampled", self.sampling.temperature > 0, of_noise, jnp.ones(self.vocab_size))

    def _of(self, tokens: Tokens, depth: Depth) -> Array:
        at_position = partial(token_noise, self.key, vocab_size=self.vocab_size)
        by_depth = jax.vmap(at_position)(self.root_position + jnp.atleast_1d(depth))
        return jnp.take_along_axis(by_depth, jnp.atleast_2d(tokens), axis=-1, mode="clip")

    def _perturbed(self, logits: Float[Array, "W C"], noise: Array) -> Array:
        sampling = self.sampling

        def demote_cut_tokens(noisy: Array) -> Array:
            """The target never draws a token that top-k or top-p cuts. It may cut others than the drafter does, though,
            so these stay as choices, behind the best that is kept.
            """
            kept = jax.vmap(lambda row: sampled_probs(row, sampling, self.control_flow))(logits) > 0
            best = jnp.where(kept, noisy, -jnp.inf).max(axis=-1, keepdims=True)
            gaps = logits - logits.max(axis=-1, keepdims=True)
            return jnp.where(kept, noisy, jnp.minimum(noisy, best + gaps))

        cuts = (sampling.top_k > 0) | (sampling.top_p < 1)
        return only_if("top_p", cuts, demote_cut_tokens, logits + sampling.temperature * noise)
