"""float32 weights that are stored in half the bytes, where that loses nothing.

Most checkpoints hold bfloat16, and a CPU's speed is the speed of reading its weights. So they stay as they were
saved, and the CPU back end widens them inside each product. All other code sees float32: `weight[...]`, a pytree's
leaves, a gradient and an optimiser's update. Only `stored` and `AsStored` show the halves.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.common.pytrees import Record
from pallas_kernels.common import round_up
from pallas_kernels.half_width import HALF, is_half, widen

T = TypeVar("T")

_VALUE: Any = vars(nnx.Variable)["_raw_value"]  # The slot through which Flax reads and writes every variable.
_widened = jax.jit(widen)


def stored(variable: nnx.Variable) -> Any:
    """Its array as it lies in memory."""
    return _VALUE.__get__(variable)


class HalfWidth(nnx.Variable):
    """A variable that reads as float32 while it holds `HALF` bits. Writing to it stores what was written."""

    def _read(self) -> Any:
        value = stored(self)
        # JAX also rebuilds a pytree around mere descriptions of its arrays.
        return _widened(value) if is_half(value) and isinstance(value, jax.Array | np.ndarray) else value

    _raw_value = property(_read, _VALUE.__set__)
    # These need no widening.
    shape: Any = property(lambda self: stored(self).shape)
    ndim = property(lambda self: stored(self).ndim)
    size = property(lambda self: stored(self).size)
    dtype = property(lambda self: jnp.dtype(jnp.float32) if is_half(stored(self)) else stored(self).dtype)


class Weight(HalfWidth, nnx.Param):
    """A trained matrix."""


def halved(array: Any) -> np.ndarray | None:
    """The `HALF` bits of an array, or None if they would not widen to exactly its values."""
    array = np.asarray(array)
    if array.dtype != jnp.bfloat16:
        bits = array.astype(np.float32, copy=False).view(np.uint32)
        if bits.flat[:64].astype(HALF).any() or bits.astype(HALF).any():  # A trained matrix fails at a glance.
            return None
        array = (bits >> 16).astype(HALF)
    return array.view(HALF)


def room_for_halves(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Empty arrays in one block. NumPy asks Linux for huge pages for so large a one, and those are read faster.

    Each starts on a cache line, so JAX uses it where it lies. Those that are never written take no memory.
    """
    line = 64 // HALF.itemsize
    starts = np.cumsum([0, *(round_up(math.prod(shape), line) for shape in shapes.values())])
    block = np.empty(starts[-1] + line, HALF)
    block = block[-(block.ctypes.data // HALF.itemsize) % line :]
    pairs = zip(shapes.items(), starts, strict=False)
    return {name: block[start : start + math.prod(shape)].reshape(shape) for (name, shape), start in pairs}


def halve(tree: Any) -> None:
    """Store each float32 matrix of a pytree at half width if it fits. Nothing reads differently afterwards."""
    for node in nodes_of(tree):
        if isinstance(node, HalfWidth):
            _halve(node)


def _halve(variable: nnx.Variable) -> None:
    value = stored(variable)
    if value.dtype == jnp.float32 and not isinstance(value, jax.core.Tracer) and (bits := halved(value)) is not None:
        variable.set_raw_value(jax.device_put(bits))


def holds_halves(tree: Any) -> bool:
    return any(isinstance(node, HalfWidth) and is_half(stored(node)) for node in nodes_of(tree))


def stored_like(new: T, old: T) -> T | None:
    """`new`, stored as `old` is. If a trained weight no longer fits, all are wide. None if their shapes differ."""
    (news, structure), (olds, old_structure) = (jax.tree.flatten(tree, is_leaf=_is_variable) for tree in (new, old))
    if [structure, *map(_form, news)] != [old_structure, *map(_form, olds)]:
        return None

    def like(node: Any, before: Any) -> Any:
        if not _is_variable(before):
            return node
        if not is_half(stored(before)):
            return before.copy(node.get_raw_value())
        _halve(variable := before.copy(stored(node)))
        return variable

    nodes = list(map(like, news, olds))
    trained = [(node, before) for node, before in zip(nodes, olds, strict=True) if isinstance(before, Weight)]
    if any(is_half(stored(node)) != is_half(stored(before)) for node, before in trained):
        for node, _ in trained:  # Or each further matrix that changes later would compile again.
            node.set_raw_value(node[...])
    return jax.tree.unflatten(structure, nodes)


def _form(node: Any) -> Any:
    parts = [node] if isinstance(node, HalfWidth) else jax.tree.leaves(node)
    return _is_variable(node), [(part.shape, part.dtype) for part in parts]


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _is_half_width(node: Any) -> bool:
    return isinstance(node, HalfWidth)


def nodes_of(tree: Any) -> list[Any]:
    """A pytree's leaves, with each `HalfWidth` as a whole, so that none is widened."""
    return jax.tree.leaves(tree, is_leaf=_is_half_width)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class AsStored:
    """A pytree whose leaves are its arrays as they lie in memory. Given it, a jitted function receives `tree`."""

    tree: Any

    def tree_flatten(self) -> tuple[list[Any], Any]:
        nodes, structure = jax.tree.flatten(self.tree, is_leaf=_is_half_width)
        kinds = tuple((type(n), tuple(n.get_metadata().items())) if _is_half_width(n) else None for n in nodes)
        return [stored(node) if kind else node for node, kind in zip(nodes, kinds, strict=True)], (structure, kinds)

    @classmethod
    def tree_unflatten(cls, layout: Any, arrays: Any) -> Any:
        structure, kinds = layout
        pairs = zip(arrays, kinds, strict=True)
        return structure.unflatten(kind[0].from_metadata(one, dict(kind[1])) if kind else one for one, kind in pairs)


def as_stored(tree: T) -> T:
    """`tree` as an argument of a jitted function, which then need not widen its weights."""
    return AsStored(tree)  # type: ignore[return-value]


def copy_of(tree: T) -> T:
    """New modules and variables around the same arrays."""
    return jax.tree.map(lambda array: array, as_stored(tree))


class RecordOfWeights(Record):
    """A `Record` that always passes through `jit` as it is stored. It is for running, and not for training."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
        fixed = [field.name for field in fields if field.metadata.get("static")]
        inputs = [field.name for field in fields if field.name not in fixed]

        def flatten(record: Any) -> tuple[list[AsStored], tuple[Any, ...]]:
            return [AsStored(getattr(record, name)) for name in inputs], tuple(getattr(record, name) for name in fixed)

        def unflatten(values: tuple[Any, ...], parts: Any) -> Any:
            return cls(**dict(zip((*fixed, *inputs), (*values, *parts), strict=True)))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
