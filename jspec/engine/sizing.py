"""How large an engine's pools are: what its prompts can need, and memory allows."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import psutil

from jspec import decode
from jspec.cache.paging import kept_window, page_bytes, split_pools
from jspec.common.errors import JspecError
from jspec.common.memory import device_memory, memory_advice, readable_size
from jspec.common.pytrees import take_rows
from jspec.common.sharding import DATA
from jspec.core.sequences import Sequences
from jspec.core.settings import Settings
from jspec.core.tree import TreeShape
from jspec.decode import Decoder
from jspec.engine.backlog import BACKLOG, for_shapes
from jspec.engine.config import EngineConfig
from jspec.engine.layout import Layout, PoolSize
from jspec.models.target import Target
from pallas_kernels.common import PAGE

LANES = 4  # Attention pays a little for each lane of a pass, even an idle one.
CPU_BYTES = 4e9  # Other programs need a CPU's memory too. A model that is larger than this may take its own size.
SMALL_BYTES = 256e6  # A pool's size is part of every program, so a small one is not fitted to the prompts.
FEWEST_PAGES, FEWEST_SNAPSHOTS = 32, 64  # Unless memory is short.


@dataclass(frozen=True)
class _Needs:
    """What a decoder's state takes, in bytes and in slots."""

    row: int  # Without its pages.
    full_page: int
    window_page: int
    window: int
    ahead: int  # The most tokens that a row gains before the host takes back its old pages.

    def pools(self, layout: Layout, pages: int) -> tuple[PoolSize, ...]:
        rows = layout.sizes[-1]
        # With no such layers, as in a replay, pages cost nothing, and must never run out.
        full = PoolSize(pages if self.full_page else (rows + layout.snapshots) * layout.table, layout.table)
        if not self.window:
            return (full,)
        most = min(layout.pages_for(self.window + self.ahead) + 1, layout.table)
        return full, PoolSize(min(pages, (rows + 2) * most), most, self.window)

    def bytes(self, layout: Layout, pages: int) -> int:
        pools = self.pools(layout, pages)
        # Changing size holds two batches for a moment. Every device holds each snapshot, and a blank row.
        rows = sum(layout.sizes[-2:]) + layout.lanes + layout.shards * (layout.snapshots + 1)
        in_pools = (pools[0].pages + 1) * self.full_page + (pools[-1].pages + 1) * self.window_page
        return layout.shards * (rows * self.row + in_pools)


def plan_layout(
    decoder: Decoder, config: EngineConfig, max_length: int, shapes: tuple[TreeShape, ...], lengths: Sequence[int]
) -> Layout:
    invariant, decoder = decoder.drafter.is_chunk_invariant(), for_shapes(decoder, shapes)
    shards, chunk = decoder.mesh.shape[DATA] if decoder.mesh else 1, min(config.chunk, max_length)
    # A target that cannot pack would run every lane's padding.
    most_lanes = 1 if type(decoder.target).run_packed is Target.run_packed else LANES

    def bare(batch_size: int) -> Layout:
        sizes = tuple(sorted({-(-size // shards) for size in replace(config, batch_size=batch_size).compiled_sizes}))
        lanes, scratch = min(sizes[-1], most_lanes), decoder.shape.scratch
        return Layout(shards, batch_size, sizes, lanes, chunk, invariant, PAGE, scratch, max_length, (), 0)

    layout, free = bare(config.batch_size or 1), free_bytes(decoder)
    rows, pools = split_pools(decode.allocate.eval_shape(decoder, **allocation(shards, max_length, 2, 2)))
    rows, free = rows.replace(shared=None), free - _bytes(rows.shared) * (decoder.mesh.size if decoder.mesh else 1)
    in_flight = 2 * config.rounds_per_call * (max(shape.levels for shape in shapes) + 1) + 1
    window = kept_window(rows) and kept_window(rows) + BACKLOG + 1  # A drafter may be that far behind.
    needs = _Needs(
        _bytes(rows) // shards, page_bytes(pools.full), page_bytes(pools.windowed), window, max(chunk, in_flight)
    )

    longest = sorted((layout.pages_for(min(length, max_length)) for length in lengths), reverse=True)
    least = layout.pages_for(config.cache_tokens) if config.cache_tokens else longest[0] if longest else layout.table
    if needs.bytes(layout, least) > free:
        most = bisect_right(range(1, layout.batch_size), free, key=lambda size: needs.bytes(bare(size), least))
        name, value = ("cache_tokens", config.cache_tokens) if config.cache_tokens else ("max_length", max_length)
        way_out = f"Lower batch_size to at most {most}, or lower {name}." if most else f"Lower {name}."
        sizes = f"need {readable_size(needs.bytes(layout, least))}, but {readable_size(free)} is free"
        problem = f"The caches for batch_size {layout.batch_size} and {name} {value} {sizes}."
        raise JspecError(f"{problem} {way_out} {memory_advice()}".strip())

    budget = _budget(decoder, layout, shapes, free)
    # A target that prepares each row for its sample, as a replay does, reads more than tokens.
    if config.share_prefixes is not False and type(decoder.target).prepare_row is Target.prepare_row:
        affordable = int(budget / 8 / (shards**2 * needs.row))
        layout = replace(layout, snapshots=max(min(affordable, max(FEWEST_SNAPSHOTS, 4 * layout.sizes[-1])), 1))
    pages = least if config.cache_tokens else max(least, _default_pages(layout, needs, longest, budget))
    return replace(layout, pools=needs.pools(layout, pages))


def _default_pages(layout: Layout, needs: _Needs, longest: list[int], budget: float) -> int:
    wanted = layout.sizes[-1] * layout.table
    if longest and needs.bytes(layout, wanted) > SMALL_BYTES:
        wanted = max(sum(longest[: layout.sizes[-1]]), layout.table)
    wanted = max(wanted + wanted // 4, FEWEST_PAGES)  # The spare pages keep prefixes.
    allowed = bisect_right(range(1, 2 * wanted), budget, key=lambda pages: needs.bytes(layout, pages))
    # Round numbers, so that similar runs share their compiled programs.
    step, fine_step = 1 << max(wanted.bit_length() - 3, 0), 1 << max(allowed.bit_length() - 7, 0)
    return min(-(-wanted // step) * step, allowed - allowed % fine_step)


def _budget(decoder: Decoder, layout: Layout, shapes: tuple[TreeShape, ...], free: int) -> float:
    """The bytes that an engine takes unless it is told otherwise."""
    if device_memory() is None:
        return min(free / 2, max(CPU_BYTES, _bytes(decoder)))
    logits = layout.batch_size * max(shape.nodes for shape in shapes) * decoder.target.vocab_size * 4
    return 0.9 * free - 5 * logits  # Compiled for an H100, a round's own arrays take five times its logits.


def allocation(rows: int, max_length: int, pages: int, window_pages: int) -> dict[str, Any]:
    """The arguments of `decode.allocate` for empty rows."""
    blank = take_rows(Sequences.of([], Settings(), max_length, 0, 0), np.zeros(rows, int))
    return {"sequences": blank, "pages": pages, "window_pages": window_pages}


def free_bytes(decoder: Decoder) -> int:
    if (memory := device_memory()) is None:
        return psutil.virtual_memory().available
    in_use, limit = memory
    return (limit - in_use) * (decoder.mesh.size if decoder.mesh else 1)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
