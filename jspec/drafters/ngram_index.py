"""Suffix matching for the n-gram drafter. An "ending" is the latest tokens, newest first."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jspec.common.pytrees import Record
from jspec.core.sequences import NO_TOKEN
from jspec.data.sample import CorpusSample


def read_back(tokens: Int[Array, "S"], ends: Int[Array, "*C"], length: int) -> Int[Array, "*C length"]:
    places = ends[..., None] - jnp.arange(length)
    return jnp.where(places >= 0, tokens[places], NO_TOKEN)


def read_after(tokens: Int[Array, "S"], ends: Int[Array, "C"], length: int) -> Int[Array, "C length"]:
    return tokens.at[ends[:, None] + 1 + jnp.arange(length)].get(mode="fill", fill_value=NO_TOKEN)


def match_lengths(tokens: Int[Array, "S"], ends: Int[Array, "C"], ending: Int[Array, "length"]) -> Int[Array, "C"]:
    """How many tokens of `ending` the text that stops at each of `ends` shares."""
    differs = (read_back(tokens, ends, len(ending)) != ending) | (ending == NO_TOKEN)
    return jnp.where(differs, jnp.arange(len(ending)), len(ending)).min(axis=-1)


class CorpusIndex(Record):
    """A corpus with its positions sorted by the text that ends there, for binary search."""

    tokens: Int[Array, "S"]  # NO_TOKEN lies between samples.
    order: Int[Array, "S"]

    @classmethod
    def of(cls, corpus: Iterable[CorpusSample], max_match: int) -> "CorpusIndex":
        tokens = np.concatenate([np.append(sample.token_ids, NO_TOKEN) for sample in corpus]).astype(np.int32)
        padded = np.pad(tokens, (max_match - 1, 0), constant_values=NO_TOKEN)
        order = np.lexsort([padded[start : start + len(tokens)] for start in range(max_match)])
        return cls(jnp.asarray(tokens), jnp.asarray(order, jnp.int32))

    def best_matches(self, ending: Int[Array, "length"], count: int, unroll: bool) -> tuple[Array, Array]:
        """Where the `count` longest matches end, and their lengths."""
        size = len(self.order)

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            there = read_back(self.tokens, self.order[middle], len(ending))
            first_difference = jnp.argmax(there != ending)
            below = (there[first_difference] < ending[first_difference]) & (low < high)
            return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

        # The longest matches are the neighbours of the place where the ending would be inserted.
        place, _ = lax.fori_loop(0, size.bit_length(), halve, (jnp.int32(0), jnp.int32(size)), unroll=unroll)
        near = place + jnp.arange(-count, count)
        ends = self.order[jnp.clip(near, 0, size - 1)]
        lengths, best = lax.top_k(
            jnp.where((near >= 0) & (near < size), match_lengths(self.tokens, ends, ending), 0), count
        )
        return ends[best], lengths
