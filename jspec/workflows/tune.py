"""Tune the GPU kernels for the shapes that a target will run."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jspec.common.errors import require
from jspec.common.sharding import DATA, MODEL
from jspec.core.tree import MAX_NODES, USUAL_SCRATCH
from jspec.devices.head_shapes import head_shapes
from jspec.devices.kernels import why_not
from jspec.devices.tuning_file import add_tuning, tuning_for
from jspec.models.model import Model
from pallas_kernels.back_ends import GPU_KERNELS, Kernel
from pallas_kernels.checks.tuning import Tuned, Workload, tune
from pallas_kernels.common import PAGE, round_up
from pallas_kernels.gather_path import gather_paths


@dataclass(frozen=True)
class TuneOptions:
    """The shapes to tune for."""

    batch_sizes: tuple[int, ...] = (1, 16)
    max_lengths: tuple[int, ...] = (896, 1920)
    """Each stands for all the lengths whose cache, with its 128 spare slots, rounds up to the same power of two."""
    nodes: tuple[int, ...] = (1, 16)
    trials: int = 8
    """The most block sizes to try for each shape."""

    def __post_init__(self) -> None:
        for name in ("batch_sizes", "max_lengths", "nodes"):
            require(min(getattr(self, name), default=0) >= 1, f"{name} must be one or more numbers from 1.")
        require(max(self.nodes) <= MAX_NODES, f"nodes must be at most {MAX_NODES}.")
        require(self.trials >= 1, f"trials must be at least 1, not {self.trials}.")


def tune_kernels(target: Model, shapes: TuneOptions) -> Iterator[Tuned]:
    """Each result is stored as it comes."""
    kernels = [kernel for kernel in GPU_KERNELS if not why_not(kernel, target)]
    require(kernels, f"There is nothing to tune, since the kernels need {why_not('pallas', target)}.")
    devices = target.mesh.shape if target.mesh else {}
    replicas, parts = devices.get(DATA, 1), devices.get(MODEL, 1)
    sizes = itertools.product(head_shapes(target), shapes.batch_sizes, shapes.max_lengths, shapes.nodes)
    for heads, batch, length, nodes in sizes:
        rows, slots = max(1, batch // replicas), round_up(length + round_up(nodes, USUAL_SCRATCH), PAGE)
        own = heads._replace(heads=heads.heads // parts, kv_heads=max(1, heads.kv_heads // parts))
        workload = Workload.random(rows, slots, nodes, own, target.dtype)
        for kernel in kernels:
            found = tune(kernel, workload, shapes.trials, tuning_for(kernel))
            found = found if _gather_is_right(kernel, workload) else replace(found, seconds=None)
            add_tuning(found)
            yield found


def _gather_is_right(kernel: Kernel, workload: Workload) -> bool:
    path = jnp.tile(jnp.array([0, 2, 3, 7, 0]), (len(workload.prefix), 1))  # Slot 2 is both read and written.
    operands = (workload.pools[0],), workload.table, workload.prefix - 8, path
    return all(map(np.array_equal, gather_paths(*operands, kernel), gather_paths(*operands, "xla")))
