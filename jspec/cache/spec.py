"""What to allocate, and where it lies on a mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jspec.common.sharding import DATA, constrain
from pallas_kernels.back_ends import Kernel
from pallas_kernels.tree_attention.blocks import Tuning


@dataclass(frozen=True)
class StateSpec:
    """What a drafter's `init` must allocate. Give it whole to `KVCache.empty`."""

    batch: int
    """Rows of the batch, B."""
    slots: int
    """Places for tokens in each row, S: the longest sequence, and room after it for the largest tree."""
    kernel: Kernel = "xla"
    """The back end that attention runs on."""
    mesh: Mesh | None = None
    """The devices that the state is split over, if there are several."""
    tuning: Tuning = ()
    """The block sizes that `jspec tune` found."""
    longest_pass: int | None = None
    """The most tokens that are run before the cache advances, if that is fewer than `slots`."""
    pages: int | None = None
    """The pages in a `KVCache`'s pool on each data shard, which an engine hands out. None gives each row its own."""
    window_pages: int | None = None
    """The same, for the layers that keep only a window."""


def lay_out(state: Any, mesh: Mesh | None) -> Any:
    """Split every array by row, so that all programs agree on where it lies. A cache may name further `mesh_axes`."""
    return map_with_axes(lambda array, axes: constrain(array, mesh, *axes), state)


def map_with_axes(change: Callable[[Any, tuple[str, ...]], Any], state: Any) -> Any:
    """`change(array, axes)` for every array, with the `mesh_axes` of the innermost record that names any."""

    def is_part(node: Any) -> bool:
        return node is not state and hasattr(node, "mesh_axes")

    def one(node: Any) -> Any:
        return map_with_axes(change, node) if is_part(node) else change(node, getattr(state, "mesh_axes", (DATA,)))

    return jax.tree.map(one, state, is_leaf=is_part)
