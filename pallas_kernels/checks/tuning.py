"""Time tree attention on the device at hand, and refine its blocks."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.back_ends import Kernel
from pallas_kernels.checks.self_check import TOLERANCE, agree
from pallas_kernels.common import PAGE, HeadShape, on_cpu
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.blocks import Blocks, Problem, Tuning, default_blocks, neighbours
from pallas_kernels.tree_attention.layout import Options

_BYTES_TO_CYCLE = 1 << 29  # Far more than a GPU's L2 cache, so that every call reads from memory.
_MOST_CALLS = 32


def median_seconds(run: Callable[[], Any], repeats: int = 7) -> float:
    jax.block_until_ready(run())
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@dataclass(frozen=True)
class Workload:
    """Random operands, with a pool for each of several calls in a row, as a model's layers have."""

    queries: Array
    pools: list[Any]
    table: Array
    prefix: Array
    mask: Array
    options: Options

    @classmethod
    def random(cls, batch: int, slots: int, nodes: int, shape: HeadShape, dtype: Any) -> "Workload":
        """Full rows that end in a binary tree. Their pages are in no order, as in an engine that has run a while."""
        pages = -(-slots // PAGE)
        table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
        pool = 1, table.size, shape.kv_heads, PAGE, shape.width
        calls = np.clip(_BYTES_TO_CYCLE // (np.prod(pool) * jnp.dtype(dtype).itemsize), 2, _MOST_CALLS)
        seeds = iter(jax.random.split(jax.random.key(0), _MOST_CALLS + 1))
        mask = np.eye(nodes, dtype=bool)
        for node in range(1, nodes):
            mask[node] |= mask[(node - 1) // 2]

        def normal(*shape: int) -> Array:
            return jax.random.normal(next(seeds), shape, dtype)

        pools = [normal(*pool) for _ in range(1 if on_cpu() else calls)]
        queries, prefix = normal(batch, nodes, shape.heads, shape.key_size), jnp.full(batch, slots - nodes)
        masks = jnp.broadcast_to(mask, (batch, nodes, nodes))
        return cls(queries, pools, jnp.asarray(table), prefix, masks, Options(value_size=shape.value_size))

    def measure(self, attend: Callable[..., Array], repeats: int = 7) -> tuple[float, np.ndarray]:
        """The seconds for one call, and the first call's output."""

        @jax.jit
        def in_a_row(queries: Array, pools: list[Any], *rest: Array) -> list[Array]:
            outputs = []
            for pool in pools:
                outputs.append(attend(queries, pool, *rest, options=self.options))
                # Each call must wait for the last. Where values are smaller than keys, this is one more launch.
                queries = queries.at[..., : outputs[-1].shape[-1]].set(outputs[-1])
            return [outputs[0], outputs[-1]]

        run = partial(in_a_row, self.queries, self.pools, self.table, self.prefix, self.mask)
        return median_seconds(run, repeats) / len(self.pools), np.asarray(run()[0], np.float32)

    def expected(self) -> np.ndarray:
        operands = self.queries, self.pools[0], self.table, self.prefix, self.mask
        return np.asarray(tree_attention(*operands, options=self.options), np.float32)

    def agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        return agree(found, expected, TOLERANCE[self.queries.dtype.name])


@dataclass(frozen=True)
class Tuned:
    problem: Problem
    blocks: Blocks
    seconds: float | None  # None if the first blocks gave a wrong result, or did not compile.


def tune(kernel: Kernel, workload: Workload, trials: int, known: Tuning = ()) -> Tuned:
    """Start from the blocks in use, and move to any neighbour that is right and clearly faster."""
    problem, expected = Problem.of(kernel, workload.queries, workload.pools[0], workload.table), workload.expected()

    def seconds_with(blocks: Blocks) -> float:
        try:
            seconds, found = workload.measure(partial(tree_attention, kernel=kernel, blocks=blocks))
        except (ValueError, jax.errors.JaxRuntimeError):  # Large blocks can outgrow shared memory.
            return np.inf
        return seconds if workload.agree(found, expected) else np.inf

    best = dict(known).get(problem) or default_blocks(problem)
    tried = {best: seconds_with(best)}
    if tried[best] == np.inf:
        return Tuned(problem, best, None)
    while len(tried) < trials and (untried := [one for one in neighbours(problem, best) if one not in tried]):
        tried[untried[0]] = seconds_with(untried[0])
        if tried[untried[0]] < 0.98 * tried[best]:
            best = untried[0]
    return Tuned(problem, best, tried[best])
