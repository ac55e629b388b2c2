"""How a GPU kernel divides its work: a rule of thumb by shape, and the neighbours that a tuner tries."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import PAGE, power_of_2_from

PROGRAMS = 256  # About two for each multiprocessor of an H100.
MAX_SPLITS = 32
MOSAIC_BLOCK = 64  # Hopper's matrix instruction takes 64 rows.
WIDE = 256  # Heads that are larger take smaller blocks, to fit in shared memory.


@dataclass(frozen=True)
class Problem:
    """The shapes that share one choice of blocks. Counts are rounded up to powers of two."""

    kernel: Kernel
    dtype: str
    head_size: int  # Of the keys.
    heads: int  # KV heads over the whole batch.
    rows: int  # Queries for each of them.
    slots: int

    @classmethod
    def of(cls, kernel: Kernel, queries: Any, pool: Any, table: Any) -> "Problem":
        (batch, length, heads, size), kv_heads = queries.shape, pool.shape[2]
        counts = batch * kv_heads, length * heads // kv_heads, table.shape[1] * PAGE
        return cls(kernel, jnp.dtype(queries.dtype).name, size, *map(power_of_2_from, counts))


@dataclass(frozen=True)
class Blocks:
    rows: int  # Queries for each program.
    keys: int  # Keys for each step of its loop.
    splits: int  # The most programs that share one row's prefix.
    stages: int  # Blocks of keys that are being fetched at once.


Tuning = tuple[tuple[Problem, Blocks], ...]  # Blocks that were found to beat the default ones.


def slots_per_split(rows: int) -> int:
    """The least context for a split. Its partial results then take a quarter of the bytes of its keys and values."""
    return max(128, 2 * rows)


def default_blocks(problem: Problem) -> Blocks:
    if problem.kernel == "mosaic":
        rows = keys = MOSAIC_BLOCK
    elif problem.dtype == "float32":  # Full precision runs outside the tensor cores, and needs far more registers.
        rows, keys = 16, 32
    else:  # Wide heads would outgrow the shared memory of smaller cards.
        rows = min(max(problem.rows, 16), 64 if problem.head_size <= WIDE else 32)
        keys = 64 if problem.head_size <= 128 else 32
    # With wide heads Mosaic GPU has room for one stage, and shares the values' columns among four programs.
    stages, parts = (1, 4) if problem.kernel == "mosaic" and problem.head_size > WIDE else (2, 1)
    programs = problem.heads * max(1, problem.rows // rows) * parts
    splits = min(MAX_SPLITS, PROGRAMS // programs, problem.slots // slots_per_split(problem.rows))
    return Blocks(rows, keys, max(1, splits), stages)


def neighbours(problem: Problem, blocks: Blocks) -> list[Blocks]:
    """The legal choices that differ from `blocks` by one step in one field."""
    fixed = (MOSAIC_BLOCK, MOSAIC_BLOCK) if problem.kernel == "mosaic" else None
    limits = {
        "splits": (1, min(2 * MAX_SPLITS, problem.slots // slots_per_split(problem.rows))),
        "stages": (1, 4),
        "keys": fixed or (32, PAGE),
        "rows": fixed or (16, min(128, problem.rows)),
    }
    found = []
    for name, (least, most) in limits.items():
        now = getattr(blocks, name)
        steps = (now + 1, now - 1) if name == "stages" else (now * 2, now // 2)
        found += [replace(blocks, **{name: value}) for value in steps if least <= value <= most]
    return found
