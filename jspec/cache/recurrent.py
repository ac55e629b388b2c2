"""The cache entry of a recurrent mixer."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jspec.common.errors import require
from jspec.common.pytrees import Record, pick
from jspec.common.sharding import DATA


class RecurrentState(Record):
    """What a recurrent mixer remembers. Subclass it, and define `after` and `blank_scratch`.

    A pass leaves `final` alone, and notes in `scratch` what each node would add to it. So a rejected node never has
    to be taken back out.
    """

    final: Array
    """[B, ...], the state after the final tokens. It is 0 in an empty row."""
    scratch: Any = None
    """A pytree of [B, N, ...] with a slot for each node that has been run since, or None."""
    mesh_axes: ClassVar[tuple[str, ...]] = (DATA,)

    def after(self, count: Int[Array, "B"]) -> Array:
        """`final` after the first `count` [B] slots of `scratch`, which hold a path in order. `count` may be 0."""
        raise NotImplementedError(f"{type(self).__name__} must define `after`.")

    def blank_scratch(self, slots: int) -> Any:
        """A `scratch` of zeros, with this many `slots`."""
        raise NotImplementedError(f"{type(self).__name__} must define `blank_scratch`.")

    def holding(self, new: Any, mask: Bool[Array, "B T N"], offset: Int[Array, "B"]) -> Self:
        """The state with `new`, a pytree of [B, T, ...], in its scratch. `mask` and `offset` are the pass's."""
        if self.scratch is None:
            require(mask.shape[1] == mask.shape[2], "Call `with_scratch` on a recurrent cache before growing a tree.")
            return self.replace(scratch=new)
        write = jax.vmap(lambda rows, part, start: jax.lax.dynamic_update_slice_in_dim(rows, part, start, 0))
        return self.replace(scratch=jax.tree.map(lambda rows, part: write(rows, part, offset), self.scratch, new))

    def gather(self, path: Int[Array, "B P"]) -> Self:
        """The state with only the slots on `path` [B, P] in its scratch."""
        return self.replace(scratch=jax.tree.map(lambda array: pick(array, path), self.scratch))

    def advance(self, count: Int[Array, "B"]) -> Self:
        """The state with the first `count` [B] scratch slots of each row made final."""
        return self if self.scratch is None else self.replace(final=self.after(count), scratch=None)

    def reset(self) -> Self:
        """The state with every row empty."""
        return self.replace(final=jnp.zeros_like(self.final), scratch=None)

    def with_scratch(self, slots: int) -> Self:
        """The state with room for a tree that is grown over `slots` slots. A single pass brings its own scratch."""
        return self.replace(scratch=self.blank_scratch(slots) if slots else None)


def is_state(node: Any) -> bool:
    return isinstance(node, RecurrentState)
