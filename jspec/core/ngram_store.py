"""What followed each n-gram in the latest replies of all requests, so that one rollout can draft from the others.

For each length of n-gram there is a hash table of a fixed size. A bucket keeps its latest entries, so old text makes
way for new, and a look-up costs the same however much is stored.
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jspec.common.pytrees import Record, pick
from jspec.core.sequences import NO_TOKEN

LENGTHS = np.array([1, 2, 3, 6])  # Of the n-grams. More of them gained nothing.
BUCKET = 32
_TABLES = np.arange(len(LENGTHS))
_MULTIPLIERS = np.cumprod(np.full(LENGTHS[-1], 0x9E3779B1, np.uint32), dtype=np.uint32)


class NgramStore(Record):
    """The one part of a state that has no batch axis. Every device holds it whole."""

    hashes: UInt32[Array, "lengths buckets BUCKET"]
    following: Int[Array, "lengths buckets BUCKET"]
    oldest: Int[Array, "lengths buckets"]  # The entry that is replaced next.
    counts: Float[Array, "V"]  # Of each token. They fade as fast as the tables forget.
    mesh_axes: ClassVar = ()

    @classmethod
    def empty(cls, tokens: int, vocab_size: int) -> "NgramStore":
        shape = len(LENGTHS), tokens // BUCKET, BUCKET
        following = jnp.full(shape, NO_TOKEN, jnp.int32)
        return cls(jnp.zeros(shape, jnp.uint32), following, jnp.zeros(shape[:2], jnp.int32), jnp.zeros(vocab_size))

    def after(self, endings: Int[Array, "*B n"]) -> Int[Array, "*B lengths BUCKET"]:
        """The tokens that have followed each length of `endings`, among gaps of NO_TOKEN."""
        hashes, buckets = self._place(endings)
        return jnp.where(self.hashes[_TABLES, buckets] == hashes[..., None], self.following[_TABLES, buckets], NO_TOKEN)

    def with_latest(self, texts: Int[Array, "B S"], length: Int[Array, "B"], count: Array, most: int) -> "NgramStore":
        """The store with the last `count` [B] tokens of each text, which are at `most` that many."""
        places, is_new = (length - count)[:, None] + jnp.arange(most), (jnp.arange(most) < count[:, None]).ravel()
        tokens = pick(texts, places).ravel()
        hashes, buckets = self._place(endings_at(texts, places - 1).reshape(len(tokens), -1))
        # Tokens of one bucket take turns. No two write to one entry, which a GPU would do in any order.
        is_earlier = np.tri(len(tokens), k=-1, dtype=bool) & is_new
        turns = ((buckets[:, None] == buckets) & is_earlier[..., None]).sum(axis=1)
        is_kept = is_new[:, None] & (turns < BUCKET)
        entries = _TABLES, buckets, jnp.where(is_kept, (self.oldest[_TABLES, buckets] + turns) % BUCKET, BUCKET)
        kept_share = jnp.exp(-count.sum() / self.following[0].size)
        return NgramStore(
            self.hashes.at[entries].set(hashes, mode="drop"),
            self.following.at[entries].set(tokens[:, None], mode="drop"),
            self.oldest.at[_TABLES, buckets].add(is_kept) % BUCKET,
            kept_share * self.counts + jnp.zeros_like(self.counts, jnp.int32).at[tokens].add(is_new),
        )

    def _place(self, endings: Int[Array, "*B n"]) -> tuple[UInt32[Array, "*B lengths"], Int[Array, "*B lengths"]]:
        hashes = jnp.cumsum((endings + 2).astype(jnp.uint32) * _MULTIPLIERS, axis=-1)[..., LENGTHS - 1]
        mixed = (hashes ^ (hashes >> 16)) * jnp.uint32(0x85EBCA6B)
        return hashes, ((mixed ^ (mixed >> 13)) % self.oldest.shape[1]).astype(jnp.int32)


def endings_at(texts: Int[Array, "B S"], ends: Int[Array, "B T"]) -> Int[Array, "B T n"]:
    """The tokens up to each of `ends`, newest first, as far back as a store looks."""
    places = ends[..., None] - jnp.arange(LENGTHS[-1])
    return jnp.where(places >= 0, pick(texts, places), NO_TOKEN)
