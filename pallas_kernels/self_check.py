"""Compare a back end with the references on the device at hand, in a few seconds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.back_ends import Kernel
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention

TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # Of the largest output.
Case = tuple[str, Callable[[Kernel], Any], float]  # A name, the result with a given back end, and its tolerance.


def check(kernel: Kernel, group: int, head_size: int, dtype: str, training: bool = False) -> str | None:
    """The first fault of the kernels for decoding or for training, or None. `group` is the queries per KV head."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape), dtype)

    for name, run, tolerance in (_training if training else _decoding)(normal, group, head_size, TOLERANCE[dtype]):
        expected = jax.device_get(run("xla"))
        try:
            found = jax.device_get(run(kernel))
        except Exception as error:  # Compilers and drivers raise many unrelated types.
            if "RESOURCE_EXHAUSTED: Out of memory" in str(error):  # That says nothing about the kernel.
                raise
            return f"its {name} failed to compile or run ({type(error).__name__}: {str(error).strip()[:200]})"
        if not all(map(partial(agree, tolerance=tolerance), jax.tree.leaves(found), jax.tree.leaves(expected))):
            return f"its {name} disagrees with the reference"
    return None


def agree(found: Any, expected: Any, tolerance: float) -> bool:
    found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
    return bool(np.abs(found - expected).max() <= tolerance * np.abs(expected).max())


def _decoding(normal: Callable[..., jax.Array], group: int, size: int, tolerance: float) -> Iterator[Case]:
    # One row uses a single split, and the other all of them and the cache's last slot. The rest is NaN, as it may be.
    slots = 704
    for nodes in (1, 5, 36):
        prefix = np.array([3, slots - nodes], np.int32)
        in_use = np.arange(slots) < prefix[:, None] + nodes
        cache = jnp.where(in_use[:, None, None, :, None], normal(2, 1, 2, slots, size), jnp.nan)
        mask = np.tile(np.tri(nodes, dtype=bool) & ~np.eye(nodes, k=-1, dtype=bool), (2, 1, 1))
        queries = 2 * normal(2, nodes, group, size)
        yield f"attention over {nodes} nodes", partial(tree_attention, queries, cache, cache, prefix, mask), tolerance
    # A ring that the second row goes round, with sinks.
    ring, sinks = normal(2, 1, 2, 384, size), normal(2, group)
    windowed = partial(tree_attention, queries, ring, ring, np.array([3, 760], np.int32), mask, window=300, sinks=sinks)
    yield "attention over a window", windowed, tolerance
    grouped = normal(4, 16, 256), normal(3, 128, 256), jnp.array([2, 0, 0, 1]), jnp.int32(3)
    yield "grouped product", partial(grouped_product, *grouped), tolerance
    path = np.array([[0, 2, 3, 7, 0], [0, 1, 2, 3, 9]], np.int32)  # Slot 2 is both read and written.
    caches = normal(2, 2, 64, size), normal(2, 2, 64, size)
    yield "gather", partial(gather_paths, caches, np.array([0, 50], np.int32), path), 0
    yield "gather in a ring", partial(gather_paths, caches, np.array([0, 125], np.int32), path, ring=True), 0
    yield "top k", partial(top_log_probs, normal(1, 3, 10_000).astype(jnp.float32), 4), 1e-5


def _training(normal: Callable[..., jax.Array], group: int, size: int, tolerance: float) -> Iterator[Case]:
    last = np.repeat(np.arange(100, dtype=np.int32), group)[None]
    operands = normal(1, 1, last.size, size) * size**-0.5, normal(1, 1, 100, size), normal(1, 1, 100, size)
    cotangents = normal(1, 1, last.size, size), normal(1, 1, last.size).astype(jnp.float32)

    @partial(jax.jit, static_argnums=0)
    def with_gradients(kernel: Kernel) -> Any:
        results, pull_back = jax.vjp(lambda *arrays: span_attention(*arrays, last // 70 * 70, last, kernel), *operands)
        return results, pull_back(cotangents)

    yield "training attention", with_gradients, tolerance
