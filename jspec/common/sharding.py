"""Arrays on a mesh with the axes "data", for rows of a batch, and "model", for attention heads and MLP columns.

With no mesh, every function here leaves things as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jspec.common.errors import require

DATA, MODEL = "data", "model"
T = TypeVar("T")


def make_mesh(data: int = 1, model: int = 1) -> Mesh | None:
    require(min(data, model) >= 1, f"data_parallel and tensor_parallel must be at least 1, not {data} and {model}.")
    needed, present = data * model, jax.device_count()
    require(
        needed == present or (needed < present and jax.process_count() == 1),
        f"data_parallel {data} x tensor_parallel {model} takes {needed} devices, but JAX has {present}.",
    )
    return None if needed == 1 else Mesh(np.array(jax.devices()[:needed]).reshape(data, model), (DATA, MODEL))


def checked_mesh(mesh: Mesh) -> Mesh:
    """A user's mesh with both axes, over which XLA places whatever is not placed here."""
    names = mesh.axis_names
    require(set(names) <= {DATA, MODEL}, f"A mesh's axes must be named {DATA!r} or {MODEL!r}, not {names}.")
    devices = mesh.devices.T if names == (MODEL, DATA) else mesh.devices
    return Mesh(devices.reshape(mesh.shape.get(DATA, 1), -1), (DATA, MODEL), axis_types=(AxisType.Auto,) * 2)


def split(mesh: Mesh, shape: Sequence[int], *axes: str | None) -> PartitionSpec:
    """The leading dimensions along `axes`. One that does not divide evenly is held whole by every device."""
    pairs = zip(shape, axes, strict=False)
    return PartitionSpec(*(axis if axis and size % mesh.shape[axis] == 0 else None for size, axis in pairs))


def still_to_split(mesh: Mesh | None) -> Mesh | None:
    """`mesh`, or None in code that is already traced for one device's part, as under `per_shard`."""
    return None if jax.sharding.get_abstract_mesh().manual_axes else mesh


def constrain(tree: T, mesh: Mesh | None, *axes: str | None) -> T:
    """Inside `jit`, lay every array out along `axes`."""
    if mesh is None or not still_to_split(mesh):
        return tree
    shardings = jax.tree.map(lambda array: NamedSharding(mesh, split(mesh, array.shape, *axes)), tree)
    return jax.lax.with_sharding_constraint(tree, shardings)


def scattered(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    """One part for every device, along the first dimension that divides. This is how ZeRO holds what is learned."""
    axis = next((axis for axis, size in enumerate(shape) if size % mesh.size == 0), None)
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, (DATA, MODEL)))


def scatter(tree: T, mesh: Mesh | None) -> T:
    """Inside `jit`, lay every array out as `scattered`."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, jax.tree.map(lambda array: scattered(mesh, array.shape), tree))


def per_shard(
    function: Callable[..., Any], mesh: Mesh | None, inputs: tuple[int | None, ...], outputs: tuple[int | None, ...]
) -> Callable[..., Any]:
    """`function` on each device's rows and heads, since XLA cannot split a kernel by itself.

    Every argument and result is batch-first. `inputs` and `outputs` give each one's axis of heads, or None. Heads are
    split if the devices divide those of the first argument that has any.
    """
    if mesh is None:
        return function

    def sharded(*arguments: Any) -> Any:
        if not still_to_split(mesh):
            return function(*arguments)
        counts = (jax.tree.leaves(one)[0].shape[axis] for one, axis in zip(arguments, inputs, strict=True) if axis)
        rows, heads = split(mesh, (len(jax.tree.leaves(arguments)[0]), next(counts, 1)), DATA, MODEL)
        specs = {None: PartitionSpec(rows), 1: PartitionSpec(rows, heads), 2: PartitionSpec(rows, None, heads)}
        in_specs, out_specs = (tuple(specs[axis] for axis in axes) for axes in (inputs, outputs))
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*arguments)

    return sharded


def per_data_shard(
    function: Callable[..., Any],
    mesh: Mesh | None,
    batch: int,
    inputs: tuple[int | None, ...],
    outputs: tuple[int, ...],
) -> Callable[..., Any]:
    """If `mesh` splits only rows, `function` on each device's own, so that no device talks to another.

    `inputs` and `outputs` give each argument's and result's axis of rows, or None if every device holds it whole.
    """
    if mesh is None or not still_to_split(mesh) or mesh.shape[MODEL] > 1:
        return function
    (rows,) = split(mesh, (batch,), DATA)
    in_specs, out_specs = (
        tuple(PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, rows) for axis in axes)
        for axes in (inputs, outputs)
    )
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def place(tree: Any, mesh: Mesh | None, *axes: str | None) -> Any:
    """Send each device only its part of arrays that every host holds. Arrays already on the mesh stay."""

    def send(array: Any) -> jax.Array:
        if mesh is None or len(getattr(getattr(array, "sharding", None), "device_set", ())) == mesh.size > 1:
            return jax.numpy.asarray(array)
        sharding = NamedSharding(mesh, split(mesh, array.shape, *axes))
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(send, tree)


def to_host(tree: T) -> T:
    """Whole NumPy copies. With several hosts, all of them must call this."""

    def fetch(array: Any) -> np.ndarray:
        local = getattr(array, "is_fully_addressable", True) or array.is_fully_replicated
        return np.asarray(array if local else multihost_utils.process_allgather(array, tiled=True))

    return jax.tree.map(fetch, tree)


def on_any_host(value: int) -> int:
    """The largest of every host's `value`, so that all take the same turn. It also waits for them."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def spans_hosts(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def from_first_host(data: bytes) -> bytes:
    """The first host's `data`, on every host. All of them must call this."""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    # JAX needs one shape from all hosts, and one that is not empty.
    fitted = np.frombuffer(data[:size].ljust(size + 1), np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(fitted), np.uint8).tobytes()[:size]
