"""Records and plain objects as JAX pytrees."""

import dataclasses
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array

T = TypeVar("T")


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a `Record` that is part of the compiled program, not an input to it."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True)
class Record:
    """Subclasses are frozen dataclasses that pass through `jit`, `vmap` and `scan`."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def replace(self, **changes: Any) -> Self:
        """A copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class Notes(dict[str, Any]):
    """Facts about an object that do not affect what it computes. All are equal, so none causes a compilation."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Notes)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return 0


def as_pytree(method: T) -> T:
    """Let a plain object pass through `jit`: attributes that hold arrays are inputs, the rest static.

    This is what keeps the weights of a user's drafter from being compiled in as constants.
    """
    cls = type(method)
    if jax.tree_util.is_tree_node(cls):
        return method

    def flatten(instance: Any) -> tuple[list[Any], Any]:
        attributes = vars(instance)
        # A variable counts as one array, since flattening it may widen a copy.
        leaves = {name: jax.tree.leaves(value, _is_array) for name, value in attributes.items()}
        # One with no leaves, such as a drafter with no weights, then compares by structure and not by identity.
        inputs = [name for name, own in leaves.items() if not own or any(map(_is_array, own))]
        fixed = tuple((name, value) for name, value in attributes.items() if name not in inputs)
        return [attributes[name] for name in inputs], (tuple(inputs), fixed)

    def unflatten(structure: Any, values: Any) -> T:
        instance = object.__new__(cls)
        vars(instance).update(zip(structure[0], values, strict=True), **dict(structure[1]))
        return instance

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return method


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def take_rows(batch: T, rows: Any) -> T:
    """Index the first axis of every array."""
    return jax.tree.map(lambda array: array[rows], batch)


def pick(array: Array, index: Array) -> Array:
    """`array[b, index[b, ...]]` for every row b."""
    return jax.vmap(lambda row, wanted: jnp.asarray(row)[wanted])(array, index)
