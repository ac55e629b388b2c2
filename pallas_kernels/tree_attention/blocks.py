"""How a GPU kernel divides its work: a rule of thumb by shape, and the neighbours that a tuner tries."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import next_power_of_2

from pallas_kernels.dispatch import Kernel

PROGRAMS = 256  # About two for each multiprocessor of an H100.
MAX_SPLITS = 32
SLOTS_PER_SPLIT = 256  # A shorter share costs more to merge than it saves.
MOSAIC_BLOCK = 64  # Hopper's matrix instruction takes 64 rows.


@dataclass(frozen=True)
class Problem:
    """The shapes that share one choice of blocks. Counts are rounded up to powers of two."""

    kernel: Kernel
    dtype: str
    head_size: int
    heads: int  # KV heads over the whole batch.
    rows: int  # Queries for each of them.
    slots: int

    @classmethod
    def of(cls, kernel: Kernel, queries: Any, keys: Any) -> "Problem":
        (batch, length, heads, size), (_, kv_heads, slots, _) = queries.shape, keys.shape
        counts = batch * kv_heads, length * heads // kv_heads, slots
        return cls(kernel, jnp.dtype(queries.dtype).name, size, *map(next_power_of_2, counts))


@dataclass(frozen=True)
class Blocks:
    rows: int  # Queries for each program.
    keys: int  # Keys for each step of its loop.
    splits: int  # Programs that share one row's prefix.
    stages: int  # Blocks of keys that are being fetched at once.


TUNED: dict[Problem, Blocks] = {}  # Read when a kernel is traced, so fill it before.


def blocks_for(problem: Problem) -> Blocks:
    if problem in TUNED:
        return TUNED[problem]
    if problem.kernel == "mosaic":
        rows = keys = MOSAIC_BLOCK
    elif problem.dtype == "float32":  # Full precision runs outside the tensor cores, and needs far more registers.
        rows, keys = 16, 32
    else:
        rows, keys = min(max(problem.rows, 16), 64), 64
    programs = problem.heads * max(1, problem.rows // rows)
    splits = min(MAX_SPLITS, PROGRAMS // programs, problem.slots // SLOTS_PER_SPLIT)
    return Blocks(rows, keys, max(1, splits), stages=2)


def neighbours(problem: Problem, blocks: Blocks) -> list[Blocks]:
    """The legal choices that differ from `blocks` by one step in one field."""
    fixed = (MOSAIC_BLOCK, MOSAIC_BLOCK) if problem.kernel == "mosaic" else None
    limits = {
        "splits": (1, min(2 * MAX_SPLITS, problem.slots // blocks.keys)),
        "stages": (1, 4),
        "keys": fixed or (32, 128),
        "rows": fixed or (16, min(128, problem.rows)),
    }
    found = []
    for name, (least, most) in limits.items():
        now = getattr(blocks, name)
        steps = (now + 1, now - 1) if name == "stages" else (now * 2, now // 2)
        found += [replace(blocks, **{name: value}) for value in steps if least <= value <= most]
    return found
