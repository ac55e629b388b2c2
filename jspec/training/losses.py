"""Losses: each takes the head's and the target's predictions for some tokens, and gives one value per token."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jspec.common.pytrees import Record, pick


class Prediction(Record):
    """What the head, or the target, predicts for T tokens.

    A loss is a function `loss(draft, target)` of two of these, which returns [T]. Row t of both is about the same
    token, so a loss need shift nothing. It is called once for each step after the root. jspec masks what is not
    supervised, averages over tokens, and weights step s by `unroll_decay` to the power s.
    """

    logits: Float[Array, "T C"]
    """Float32, over the head's C draft tokens, for the target too. With `sampled_vocab`, each of the head's has the log
    of how many tokens it stands for added."""
    hidden: Float[Array, "T H"]
    """The head's output, or the target's last hidden state after its norm."""
    label: Int[Array, "T"] | None = None
    """For the target, the column of the token that the corpus has there, or -1 if the head cannot draft it."""


Loss = Callable[[Prediction, Prediction], Float[Array, "T"]]


def with_offsets(draft: Prediction, offsets: Float[Array, "C"] | None) -> Prediction:
    """In a sampled vocabulary, each column then counts for as many tokens as it stands for."""
    return draft if offsets is None else draft.replace(logits=draft.logits + offsets)


def cross_entropy(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """Against the target's whole distribution, not one token. This is EAGLE-3's loss."""
    return optax.softmax_cross_entropy(draft.logits, jax.nn.softmax(target.logits))


def sharpened(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """Against the target at temperature 0.5, which is nearer to what greedy decoding accepts."""
    return cross_entropy(draft, target.replace(logits=2 * target.logits))


def label_log_probs(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    assert target.label is not None
    found = pick(draft.logits, target.label) - jax.nn.logsumexp(draft.logits, axis=-1)
    return jnp.where(target.label >= 0, found, -jnp.inf)


def corpus_token(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """Cross-entropy against the corpus's own token, if the head can draft it. This is DFlash's loss."""
    return -jnp.nan_to_num(label_log_probs(draft, target), nan=jnp.nan, neginf=0)


def distance(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """L1 between the two distributions. Half of it is the chance that a sampled token is rejected."""
    return jnp.abs(jax.nn.softmax(draft.logits) - jax.nn.softmax(target.logits)).sum(axis=-1)


def dspark(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    return 0.1 * corpus_token(draft, target) + 0.9 * distance(draft, target)


def regression(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """Smooth L1 between the hidden states."""
    return optax.huber_loss(draft.hidden.astype(jnp.float32), target.hidden.astype(jnp.float32)).mean(axis=-1)


def eagle1(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    return regression(draft, target) + 0.1 * cross_entropy(draft, target)


def acceptance(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """Minus the log of the chance that a sampled token is accepted: the sum of min(target, draft).

    Without the log, an untrained head would get almost no gradient.
    """
    return -jax.nn.logsumexp(jnp.minimum(jax.nn.log_softmax(draft.logits), jax.nn.log_softmax(target.logits)), axis=-1)


def lk_hybrid(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """KL divergence where little is accepted, giving way to the chance of a rejection as more is (Samarin et al.,
    2026, arXiv:2602.23881).
    """
    rejected, wanted = distance(draft, target) / 2, jax.nn.softmax(target.logits)
    share = jnp.exp(-3 * (1 - jax.lax.stop_gradient(rejected)))
    return share * optax.kl_divergence(jax.nn.log_softmax(draft.logits), wanted) + (1 - share) * rejected


def expected_length(draft: Prediction, target: Prediction) -> Float[Array, "T"]:
    """Minus the number of tokens that a sampled chain gets accepted, on average.

    That is no sum over tokens. This gives each token's chance, and training takes the `survival` along each draft.
    """
    return 1 - distance(draft, target) / 2


def survival(chances: Float[Array, "steps *B"], counts: Bool[Array, "steps *B"]) -> Float[Array, "steps"]:
    """How many drafts are accepted down to each step, on average, from each token's chance if those before it are."""
    return jnp.cumprod(jnp.where(counts, chances, 0), axis=0).reshape(len(chances), -1).sum(axis=1)


LOSSES: dict[str, Loss] = {
    loss.__name__: loss
    for loss in (
        cross_entropy,
        sharpened,
        corpus_token,
        dspark,
        regression,
        eagle1,
        acceptance,
        lk_hybrid,
        expected_length,
    )
}
