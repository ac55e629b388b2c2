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
from pallas_kernels.common import on_cpu
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.blocks import Blocks, Problem, Tuning, default_blocks, neighbours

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
    """Random operands, with a cache for each of several calls in a row, as a model's layers have."""

    queries: Array
    caches: list[Array]
    prefix: Array
    mask: Array

    @classmethod
    def random(cls, batch: int, slots: int, nodes: int, heads: int, kv_heads: int, size: int, dtype: Any) -> "Workload":
        """Full caches that end in a binary tree."""
        shape = batch, kv_heads, 2, slots, size
        calls = np.clip(_BYTES_TO_CYCLE // (np.prod(shape) * jnp.dtype(dtype).itemsize), 2, _MOST_CALLS)
        seeds = iter(jax.random.split(jax.random.key(0), _MOST_CALLS + 1))
        mask = np.eye(nodes, dtype=bool)
        for node in range(1, nodes):
            mask[node] |= mask[(node - 1) // 2]

        def normal(shape: tuple[int, ...]) -> Array:
            return jax.random.normal(next(seeds), shape, dtype)

        caches = [normal(shape) for _ in range(1 if on_cpu() else calls)]
        masks = jnp.broadcast_to(mask, (batch, nodes, nodes))
        return cls(normal((batch, nodes, heads, size)), caches, jnp.full(batch, slots - nodes), masks)

    def measure(self, attend: Callable[..., Array], repeats: int = 7) -> tuple[float, np.ndarray]:
        """The seconds for one call, and the first call's output."""

        @jax.jit
        def in_a_row(queries: Array, caches: list[Array], prefix: Array, mask: Array) -> list[Array]:
            outputs = [queries]
            for cache in caches:
                outputs.append(attend(outputs[-1], cache, prefix, mask))
            return [outputs[1], outputs[-1]]

        run = partial(in_a_row, self.queries, self.caches, self.prefix, self.mask)
        return median_seconds(run, repeats) / len(self.caches), np.asarray(run()[0], np.float32)

    def expected(self) -> np.ndarray:
        return np.asarray(tree_attention(self.queries, self.caches[0], self.prefix, self.mask), np.float32)

    def agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        return agree(found, expected, TOLERANCE[self.queries.dtype.name])


@dataclass(frozen=True)
class Tuned:
    problem: Problem
    blocks: Blocks
    seconds: float | None  # None if the first blocks gave a wrong result, or did not compile.


def tune(kernel: Kernel, workload: Workload, trials: int, known: Tuning = ()) -> Tuned:
    """Start from the blocks in use, and move to any neighbour that is right and clearly faster."""
    problem, expected = Problem.of(kernel, workload.queries, workload.caches[0]), workload.expected()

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
