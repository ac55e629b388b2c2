"""From matches to a node's choices: each match votes for the token that followed it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import pick
from jspec.core.coupling import Noise
from jspec.core.ngram_store import BUCKET, LENGTHS, NgramStore
from jspec.core.sequences import NO_TOKEN
from jspec.drafters.growth.choices import Choices
from pallas_kernels.top_k import top

# A match of n tokens casts n ** 2 votes for what followed it, against this many for "something else".
# One match of 1, 2, 4 and 8 tokens is then trusted 14%, 40%, 73% and 91% of the time.
_DOUBT = 6.0
_COMMON_VOTES = 20.0  # Shared out among all tokens, by how common they are in a store.
_COMMON_CHOICES = 8  # How many of those join the choices, though no match speaks for them.
_NOISE_POWER = 0.4  # Counts are a rough guess at the target's probabilities, so its noise gets less than its full say.


def choices_by_vote(tokens: Int[Array, "B 1 C"], votes: Float[Array, "B W C"]) -> Choices:
    share = _tally(tokens, votes) / (votes.sum(axis=-1, keepdims=True) + _DOUBT)
    return Choices(jnp.log(share), jnp.broadcast_to(tokens, share.shape))


def choices_with_store(
    tokens: Int[Array, "B 1 C"], votes: Float[Array, "B W C"], store: NgramStore, endings: Int[Array, "B W n"],
    matches: tuple[int, int], noise: Noise | None, depth: Array,
) -> Choices:  # fmt: skip
    """As `choices_by_vote`, joined by what followed each node's ending in other replies.

    `matches` are the shortest length that counts, and the one at which matches tie.
    """
    tokens = jnp.broadcast_to(tokens, votes.shape)
    stored = store.after(endings).reshape(*tokens.shape[:2], -1)
    by_length = jnp.repeat((matches[0] <= LENGTHS) * jnp.minimum(LENGTHS, matches[1]) ** 2, BUCKET)
    common = (matches[0] == 0) * _COMMON_VOTES * store.counts / jnp.maximum(store.counts.sum(), 1)
    luck = jnp.ones((len(tokens), len(common)))
    if noise is not None:
        luck = jax.vmap(lambda row: row.luck(depth, _NOISE_POWER))(noise)
    spare = top(common * luck, min(_COMMON_CHOICES, len(common)))[1][:, None].repeat(tokens.shape[1], axis=1)
    tokens = jnp.concatenate([tokens, stored, spare], axis=-1)
    # A spare token's vote only gets it counted.
    votes = jnp.concatenate([votes, (stored != NO_TOKEN) * by_length, 1e-9 * (common[spare] > 0)], axis=-1)
    totals = _tally(tokens, votes)
    totals = jnp.where(totals > 0, (totals + common[tokens]) * pick(luck, tokens), 0)
    return Choices(jnp.log(totals / (totals.sum(axis=-1, keepdims=True) + _DOUBT)), tokens, coupled=True)


def _tally(tokens: Array, votes: Array) -> Array:
    """All of a token's votes at its first voter, and 0 elsewhere."""
    same = (tokens[..., None] == tokens[..., None, :]) & (votes > 0)[..., None, :]
    is_first = (votes > 0) & ~jnp.tril(same, k=-1).any(axis=-1)
    return jnp.where(is_first, (same * votes[..., None, :]).sum(axis=-1), 0)
