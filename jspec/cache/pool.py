"""The cache entry of an attention layer: a pool of pages, which a table assigns to rows."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, static
from jspec.common.sharding import DATA, MODEL
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import PAGE
from pallas_kernels.native import can_run
from pallas_kernels.tree_attention import native, tree_attention
from pallas_kernels.tree_attention.blocks import Problem, Tuning
from pallas_kernels.tree_attention.layout import Options, by_row, places


class Pool(Record):
    """G groups of P pages. The rows of a batch are divided evenly over the groups, and use only their own group's.

    In an engine a group is a data shard. Otherwise each row is a group, so that the whole state is batch-first.
    """

    pages: Float[Array, "G P Hkv PAGE W"]
    key_size: int = static()  # A slot's key is the first so many of its W entries,
    value_size: int = static()  # and its value the last so many. In latent attention the value is part of the key.
    windowed: bool = static(False)  # Whether it holds only a window, and so follows the cache's `window_table`.
    mesh_axes: ClassVar = (DATA, None, MODEL)

    @classmethod
    def empty(cls, spec: StateSpec, heads: int, key_size: int, value_size: int, width: int, dtype: DTypeLike) -> "Pool":
        shards = spec.mesh.shape[DATA] if spec.mesh else 1
        pages = (shards, spec.pages) if spec.pages else (spec.batch, pages_for(spec.slots))
        return cls(jnp.zeros((*pages, heads, PAGE, width), dtype), key_size, value_size)

    def by_row(self, table: Array) -> tuple[Float[Array, "B Hkv S Dk"], Float[Array, "B Hkv S Dv"]]:
        """Copies of each row's keys and values, in order."""
        both = by_row(self.pages, table)
        return both[..., : self.key_size], both[..., -self.value_size :]

    def written(self, kernel: Kernel, table: Array, keys: Array, values: Array, start: Int[Array, "B"]) -> "Pool":
        """With `keys` and `values` [B, T, Hkv, D] in the slots from `start` on."""
        if kernel == "native" and can_run(self.pages, keys, values):
            return self.replace(pages=native.write(self.pages, table, keys, values, start))
        both, width = keys, self.pages.shape[-1]
        if width > self.key_size:
            # Pads and a select, unlike a concatenation, fuse into the write, together with RoPE before it.
            keys, values = (
                lax.pad(part, jnp.zeros((), part.dtype), [(0, 0, 0)] * 3 + [(before, after, 0)])
                for part, before, after in ((keys, 0, self.value_size), (values, self.key_size, 0))
            )
            both = jnp.where(jnp.arange(width) < self.key_size, keys, values)
        slots = self.pages.at[places(self.pages, table, start[:, None] + jnp.arange(both.shape[1]))]
        # Only the padding of a prompt chunk can fall off the end. Rows collide only in a page that nothing reads.
        return self.replace(pages=slots.set(both, mode="drop", unique_indices=True, wrap_negative_indices=False))


def is_pool(node: Any) -> bool:
    return isinstance(node, Pool)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


def new_table(spec: StateSpec, kept_slots: int) -> Int[Array, "B pages"]:
    """Each row goes round its own pages, which hold `kept_slots`. An engine's rows have none yet."""
    own = 1 if spec.pages else pages_for(kept_slots)
    return jnp.tile(jnp.arange(pages_for(spec.slots)) % own, (spec.batch, 1))


@partial(jax.jit, static_argnums=(0, 1, 2))
def write_and_attend(
    kernel: Kernel, tuning: Tuning, options: Options, pool: Pool, table: Array, queries: Array, keys: Any, values: Any,
    prefix: Array, offset: Array, mask: Array, sinks: Array | None,
) -> tuple[Pool, Array]:  # fmt: skip
    pool = pool if keys is None else pool.written(kernel, table, keys, values, prefix + offset)
    blocks = dict(tuning).get(Problem.of(kernel, queries, pool.pages, table)) if tuning else None
    return pool, tree_attention(queries, pool.pages, table, prefix, mask, kernel, blocks, options, sinks)
