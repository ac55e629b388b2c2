"""All that an engine compiles."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jspec import decode
from jspec.cache import paging
from jspec.cache.keys_values import KVCache
from jspec.cache.paging import Pools, with_tables
from jspec.cache.spec import lay_out
from jspec.common.pytrees import Record, static, take_rows
from jspec.common.sharding import place
from jspec.core.protocols import Commit, Taps
from jspec.core.sequences import Emitted
from jspec.core.tree import PLAIN, TreeShape
from jspec.decode import Decoder, Round, State
from jspec.engine.backlog import Backlogged
from jspec.engine.kept import Kept
from jspec.engine.pool import DUMMY

Tables = list[Any]  # The page tables of a state's rows, one for each pool.


class Flat(Record):
    """A decoder flattened once. Walking a model's modules on every call would cost milliseconds."""

    leaves: list[Array]
    structure: Any = static()

    @classmethod
    def of(cls, decoder: Decoder) -> "Flat":
        leaves, structure = jax.tree.flatten(decoder)
        return cls(place(leaves, decoder.mesh), structure)

    @property
    def decoder(self) -> Decoder:
        return jax.tree.unflatten(self.structure, self.leaves)


class Listener(Record):
    """Stands in for a drafter while the target reads a prompt. Its state is the commit that it was shown."""

    taps: Taps = static()

    def observe(self, state: None, commit: Commit) -> Commit:
        return commit


def _on_pages(state: Any, tables: Tables) -> Any:
    """A row with no pages is idle. Its caches are emptied, or attention would still pay for its last request."""

    def emptied(node: Any) -> Any:
        is_cache = isinstance(node, KVCache)
        return node.replace(length=jnp.where(tables[0][:, 0] == DUMMY, 0, node.length)) if is_cache else node

    return jax.tree.map(emptied, with_tables(state, *tables), is_leaf=lambda node: isinstance(node, KVCache))


@partial(Kept, static_argnames=("size", "packed"), donate_argnames="state")
def prefill_target(
    flat: Flat, state: State, tables: Tables, counts: Array, size: int, packed: int | None
) -> tuple[State, Emitted]:
    return decode.prefill_chunk(flat.decoder, _on_pages(state, tables), size, counts, packed)


@partial(Kept, donate_argnames="drafter_state")
@jax.named_scope("prefill")
def prefill_drafter(flat: Flat, drafter_state: Any, tables: Tables, commit: Commit) -> Any:
    decoder = flat.decoder
    return lay_out(decode.observe(decoder, _on_pages(drafter_state, tables), commit), decoder.mesh)


def _rounds(
    flat: Flat, state: State, occupied: Array, rounds: Array, shape: TreeShape, capacity: int,
    tables: Tables | None = None,
) -> tuple[State, Round]:  # fmt: skip
    decoder = flat.decoder.replace(shape=shape)
    if isinstance(decoder.drafter, Backlogged):
        decoder = decoder.replace(drafter=decoder.drafter.replace(deferring=shape == PLAIN))
    state = state.replace(sequences=state.sequences.replace(limit=jnp.where(occupied, state.sequences.limit, 0)))
    return decode.run_rounds(decoder, _on_pages(state, tables) if tables else state, rounds, capacity)


@cache
def jitted_rounds(**options: Any) -> Any:
    return Kept(_rounds, static_argnames=("shape", "capacity"), donate_argnames="state", compiler_options=options)


@partial(jax.jit, donate_argnames="drafter_state")
def catch_up(flat: Flat, drafter_state: Any, tables: Tables) -> Any:
    decoder: Any = flat.decoder
    return lay_out(decoder.drafter.catch_up(_on_pages(drafter_state, tables)), decoder.mesh)


@jax.jit
def empty_store(flat: Flat) -> Any:
    decoder = flat.decoder
    return lay_out(decode.empty_store(decoder), decoder.mesh)


@partial(jax.jit, static_argnames="mesh")
def copy_rows(rows: Any, chosen: Array, mesh: Mesh | None) -> Any:
    return lay_out(take_rows(rows, chosen), mesh)


@partial(jax.jit, static_argnames="mesh", donate_argnames="rows")
def put_row(rows: State, row: State, place: Array, mesh: Mesh | None) -> State:
    put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=place, axis=0)
    return lay_out(jax.tree.map(put, rows, row), mesh)


@partial(jax.jit, static_argnames="mesh", donate_argnames="pools")
def copy_pages(pools: Pools, pages: Array, mesh: Mesh | None) -> Pools:
    """`pages` has, for both kinds of pool, the pages of each shard to copy from and to."""
    return lay_out(Pools(paging.copy_pages(pools.full, *pages[0]), paging.copy_pages(pools.windowed, *pages[1])), mesh)
