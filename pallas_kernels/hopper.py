"""Building blocks of the Mosaic GPU kernels, in each of which one warpgroup runs a program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common import on_cpu

MATRIX = plgpu.Layout.WGMMA  # How the tensor cores spread a product over registers.
COLUMN, ROW = MATRIX.reduce(1), MATRIX.reduce(0)


def launcher(name: str, body: Callable[..., None], grid: Mapping[str, int], scratch: Any, results: Any) -> Any:
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if on_cpu() else None,
    )


def tiled(shape: tuple[int, ...], head_size: int) -> Any:
    """bfloat16 shared memory that the tensor cores can read, in the widest tiles that divide the head size."""
    width = next(width for width in (64, 32, 16) if head_size % width == 0)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def output_columns(head_size: int) -> int:
    """The columns of a result that one program sums. More than 128 would not fit in its registers."""
    return largest_part(head_size, 128, unit=64)


def largest_part(size: int, most: int, unit: int) -> int:
    """`size`, or if that is above `most`, the largest multiple of `unit` up to `most` that divides it."""
    return size if size <= most else next(part for part in range(most, 0, -unit) if size % part == 0)


def group_of(row: Array, table: Any, pool: Any) -> Array:
    """Which of the pool's groups of pages a row uses."""
    return lax.div(row, jnp.int32(table.shape[0] // pool.shape[0]))


def product(first: Any, second: Any) -> Array:
    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, first, second)
        return accumulator[...]  # Reading waits for the tensor cores.

    return pl.run_scoped(multiply, plgpu.ACC((first.shape[0], second.shape[1]), jnp.float32))


def scores_of(queries: Any, keys: Any) -> Array:
    """Wide heads go in a loop, or the addresses of all their tiles would be kept in registers, and spill."""
    size = queries.shape[1]
    if (count := largest_part(size, 256, unit=64)) == size:
        return product(queries, keys.transpose((1, 0)))

    def add(part: Array, scores: Array) -> Array:
        columns = pl.ds(part * count, count)
        return scores + product(queries.at[:, columns], keys.at[:, columns].transpose((1, 0)))

    return lax.fori_loop(0, size // count, add, zeros((queries.shape[0], keys.shape[0])))


def product_through(stored: Any, first: Array, second: Any) -> Array:
    """`first` goes by way of shared memory. Hopper could take it from registers, but the interpreter could not."""
    stored[...] = first.astype(stored.dtype)
    plgpu.commit_smem()
    return product(stored, second)


def zeros(shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if len(shape) == 2 else COLUMN)


def across(column: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def down(row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(row, like.shape, [1])


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """Registers to global memory. A bfloat16 tile fills half-sectors there, which JAX 0.12 refuses unless told."""
    if jax.__version_info__ >= (0, 12):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)


def iota(like: Array, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=MATRIX)


@dataclass(frozen=True)
class Pipeline:
    """The copy engine fetches blocks `first` to `end` a few steps ahead, into buffers with a leading axis of stages."""

    sources: Callable[[Array], Sequence[Any]]  # A block's place in global memory, for each buffer.
    buffers: Sequence[Any]
    arrived: Any
    first: Array
    end: Array

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def start(self) -> None:
        for ahead in range(self.stages):
            self._fetch(self.first + ahead)

    def wait_for(self, index: Array) -> list[Any]:
        plgpu.barrier_wait(self.arrived.at[self._stage(index)])
        return [buffer.at[self._stage(index)] for buffer in self.buffers]

    def release(self, index: Array) -> None:
        self._fetch(index + self.stages)

    def _stage(self, index: Array) -> Array:
        return lax.rem(index - self.first, jnp.int32(self.stages))

    def _fetch(self, index: Array) -> None:
        @pl.when(index < self.end)
        def _() -> None:
            stage = self._stage(index)
            for source, buffer in zip(self.sources(index), self.buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.arrived.at[stage])
