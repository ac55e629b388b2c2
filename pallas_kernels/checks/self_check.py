"""Compare a back end with the references on the device at hand, in a few seconds."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels.back_ends import Kernel
from pallas_kernels.checks.verdicts import Inconclusive, doubt_in
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention

TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # Of the largest output.
RUNS = 3  # XLA runs a program launch by launch, then builds its CUDA graph, and then reuses it.
Watch = Callable[[str, bool], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]  # Of the operands, and `kernel` by name.
    operands: tuple[Any, ...]
    tolerance: float


def check(
    kernel: Kernel, group: int, head_size: int, dtype: str, training: bool = False,
    options: Mapping[str, Any] | None = None, devices: Sequence[Any] = (),
    watched: Watch = lambda *_: contextlib.nullcontext(),
) -> str | None:  # fmt: skip
    """The first fault of the kernels for decoding or for training, or None. `group` is the queries per KV head.

    `options` are for XLA. `watched(name, is_running)` surrounds the compiling of each kernel, and then its runs.
    Raises `Inconclusive` for a failure that is not the kernel's.
    """
    rng, mesh = np.random.default_rng(0), Mesh(np.array(devices or jax.local_devices()[:1]), "card")

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(jnp.dtype(dtype))

    for case in (_training if training else _decoding)(normal, group, head_size, TOLERANCE[dtype]):
        try:
            operands = jax.device_put((np.True_, case.operands), NamedSharding(mesh, PartitionSpec()))
            expected = jax.device_get(jax.jit(partial(case.function, kernel="xla"))(*case.operands))
        except Exception as error:  # Compilers and drivers raise many unrelated types.
            raise doubt_in(repr(error)) or Inconclusive(f"the reference failed ({_in_short(error)})") from error
        try:
            with watched(case.name, False):
                program = as_in_a_round(partial(case.function, kernel=kernel), expected, mesh)
                compiled = program.lower(*operands).compile(dict(options or {}))
            with watched(case.name, True):
                runs = [jax.device_get(compiled(*operands)) for _ in range(RUNS)]
        except Exception as error:
            if doubt := doubt_in(repr(error)):
                raise doubt from error
            return f"its {case.name} failed to compile or run ({_in_short(error)})"
        is_right = partial(agree, tolerance=case.tolerance)
        if not all(jax.tree.all(jax.tree.map(is_right, found, expected)) for found in runs):
            return f"its {case.name} disagrees with the reference"
    return None


def as_in_a_round(function: Callable[..., Any], like: Any, mesh: Mesh) -> Any:
    """A program that calls `function` inside a conditional, under `shard_map`. It stacks every device's results."""

    def on_device(is_wanted: jax.Array, operands: Any) -> Any:
        results = lax.cond(is_wanted, lambda: function(*operands), lambda: jax.tree.map(jnp.zeros_like, like))
        return jax.tree.map(lambda array: array[None], results)

    whole, stacked = PartitionSpec(), PartitionSpec(*mesh.axis_names)
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=stacked, check_vma=False))


def agree(found: Any, expected: Any, tolerance: float) -> bool:
    found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
    return bool(np.abs(found - expected).max() <= tolerance * np.abs(expected).max())


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:200]}"


def _decoding(normal: Callable[..., np.ndarray], group: int, size: int, tolerance: float) -> Iterator[Case]:
    # One row uses a single split, and the other all of them and the cache's last slot. The rest is NaN, as it may be.
    slots = 704
    for nodes in (1, 5, 36):
        prefix, cache = np.array([3, slots - nodes], np.int32), normal(2, 1, 2, slots, size)
        cache[0, :, :, prefix[0] + nodes :] = np.nan
        mask = np.tile(np.tri(nodes, dtype=bool) & ~np.eye(nodes, k=-1, dtype=bool), (2, 1, 1))
        queries = normal(2, nodes, group, size)
        queries += queries  # Sharper weights make a wrong mask easier to see.
        yield Case(f"attention over {nodes} nodes", tree_attention, (queries, cache, prefix, mask), tolerance)

    def windowed(*operands: Any, kernel: Kernel) -> jax.Array:
        return tree_attention(*operands[:4], kernel=kernel, window=300, sinks=operands[4])

    # A ring that the second row goes round, with sinks.
    ring, prefix = normal(2, 1, 2, 384, size), np.array([3, 760], np.int32)
    yield Case("attention over a window", windowed, (queries, ring, prefix, mask, normal(2, group)), tolerance)
    grouped = normal(4, 16, 256), normal(3, 128, 256), np.array([2, 0, 0, 1], np.int32), np.int32(3)
    yield Case("grouped product", grouped_product, grouped, tolerance)
    path = np.array([[0, 2, 3, 7, 0], [0, 1, 2, 3, 9]], np.int32)  # Slot 2 is both read and written.
    caches = normal(2, 1, 2, 64, size), normal(2, 1, 2, 64, size)
    yield Case("gather", gather_paths, (caches, np.array([0, 50], np.int32), path), 0)
    yield Case("gather in a ring", partial(gather_paths, ring=True), (caches, np.array([0, 125], np.int32), path), 0)
    yield Case("top k", partial(top_log_probs, count=4), (normal(1, 3, 10_000).astype(np.float32),), 1e-5)


def _training(normal: Callable[..., np.ndarray], group: int, size: int, tolerance: float) -> Iterator[Case]:
    last = np.repeat(np.arange(100, dtype=np.int32), group)[None]
    operands = normal(1, 1, last.size, size), normal(1, 1, 100, size), normal(1, 1, 100, size)
    cotangents = normal(1, 1, last.size, size), normal(1, 1, last.size).astype(np.float32)

    def with_gradients(operands: Any, cotangents: Any, kernel: Kernel) -> Any:
        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> Any:
            return span_attention(queries * size**-0.5, keys, values, last // 70 * 70, last, kernel)

        results, pull_back = jax.vjp(attend, *operands)
        return results, pull_back(cotangents)

    yield Case("training attention", with_gradients, (operands, cotangents), tolerance)
