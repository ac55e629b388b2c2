"""Compare a back end with the references on the device at hand, in a few seconds."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels.back_ends import Kernel
from pallas_kernels.checks.verdicts import Inconclusive, doubt_in
from pallas_kernels.common import PAGE, HeadShape
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.layout import Options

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
    kernel: Kernel, shapes: Sequence[Sequence[int]], dtype: str, training: bool = False,
    options: Mapping[str, Any] | None = None, devices: Sequence[Any] = (),
    watched: Watch = lambda *_: contextlib.nullcontext(),
) -> str | None:  # fmt: skip
    """The first fault of the kernels for decoding or for training, or None. `shapes` are `HeadShape`s.

    `options` are for XLA. `watched(name, is_running)` surrounds the compiling of each kernel, and then its runs.
    Raises `Inconclusive` for a failure that is not the kernel's.
    """
    rng, mesh = np.random.default_rng(0), Mesh(np.array(devices or jax.local_devices()[:1]), "card")

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(jnp.dtype(dtype))

    tolerance, cases_of = TOLERANCE[dtype], _training if training else _decoding
    for_each_shape = (cases_of(normal, HeadShape(*shape), tolerance) for shape in shapes)
    for case in itertools.chain(*for_each_shape, () if training else _of_any_shape(normal, tolerance)):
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


def _decoding(normal: Callable[..., np.ndarray], shape: HeadShape, tolerance: float) -> Iterator[Case]:
    # One row uses a single split, and the other all of them and its last slot. The rest is NaN, as it may be.
    group, pages = shape.heads // shape.kv_heads, 11
    table = np.random.default_rng(0).permutation(2 * pages).astype(np.int32).reshape(2, pages)
    options = Options(value_size=shape.value_size)
    for nodes in (1, 5, 36):
        prefix, pool = np.array([3, pages * PAGE - nodes], np.int32), normal(1, table.size, 1, PAGE, shape.width)
        pool[0, table[0, 0], :, prefix[0] + nodes :] = pool[0, table[0, 1:]] = np.nan
        mask = np.tile(np.tri(nodes, dtype=bool) & ~np.eye(nodes, k=-1, dtype=bool), (2, 1, 1))
        queries = normal(2, nodes, group, shape.key_size)
        queries += queries  # Sharper weights make a wrong mask easier to see.
        operands = queries, pool, table, prefix, mask
        yield Case(f"attention over {nodes} nodes", partial(tree_attention, options=options), operands, tolerance)

    def windowed(*operands: Any, kernel: Kernel) -> jax.Array:
        own = replace(options, scale=0.7 * shape.key_size**-0.5, window=300, keep_first=4)
        return tree_attention(*operands[:5], kernel=kernel, options=own, sinks=operands[5])

    yield Case("attention over a window", windowed, (*operands, normal(2, group)), tolerance)
    # Slot 2 is both read and written, and the second path crosses from one page to another.
    path = np.array([[0, 2, 3, 7, 0], [0, 1, 2, 3, 9]], np.int32)
    pools = normal(*pool.shape), normal(*pool.shape)
    yield Case("gather", gather_paths, (pools, table, np.array([0, PAGE - 6], np.int32), path), 0)


def _of_any_shape(normal: Callable[..., np.ndarray], tolerance: float) -> Iterator[Case]:
    grouped = normal(4, 16, 256), normal(3, 128, 256), np.array([2, 0, 0, 1], np.int32), np.int32(3)
    yield Case("grouped product", grouped_product, grouped, tolerance)
    yield Case("top k", partial(top_log_probs, count=4), (normal(1, 3, 10_000).astype(np.float32),), 1e-5)


def _training(normal: Callable[..., np.ndarray], shape: HeadShape, tolerance: float) -> Iterator[Case]:
    last, size = np.repeat(np.arange(100, dtype=np.int32), shape.heads // shape.kv_heads)[None], shape.key_size
    operands = normal(1, 1, last.size, size), normal(1, 1, 100, size), normal(1, 1, 100, shape.value_size)
    cotangents = normal(1, 1, last.size, shape.value_size), normal(1, 1, last.size).astype(np.float32)

    def with_gradients(operands: Any, cotangents: Any, kernel: Kernel) -> Any:
        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> Any:
            return span_attention(queries * size**-0.5, keys, values, last // 70 * 70, last, kernel)

        results, pull_back = jax.vjp(attend, *operands)
        return results, pull_back(cotangents)

    yield Case("training attention", with_gradients, (operands, cotangents), tolerance)
