"""The part of a layer that passes information between tokens. docs/layers.md shows how to write one."""

from functools import partial
from typing import Any

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jspec.cache.attention import Attend
from jspec.cache.spec import StateSpec
from pallas_kernels.common import HeadShape


class Mixer(nnx.Module):
    """The part of a layer that passes information between tokens, such as attention or a recurrence.

    A subclass holds its weights, sets `index`, and defines `new_entry`, `over_tree` and `over_packed_rows`.
    """

    index: int
    """Its layer's number, which is its entry's place in the cache."""

    @property
    def head_shape(self) -> HeadShape | None:
        """The shape of its heads if it runs the attention kernels, which are then checked and tuned for that."""
        return None

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> Any:
        """Its empty entry in the cache of a model of `dtype`: a `RecurrentState`, or a tuple of them, for `spec`."""
        raise NotImplementedError(f"{type(self).__name__} must define `new_entry`.")

    def over_tree(self, x: Array, positions: Array, entry: Any, mask: Array, offset: Array) -> tuple[Array, Any]:
        """Decoding's pass, over T nodes of a tree or T tokens of a prompt.

        Args:
            x: [B, T, H], normalised.
            positions: [B, T].
            entry: Its entry in the cache.
            mask: [B, T, N], the scratch slots that hold each node and its ancestors.
            offset: [B], the scratch slot of the first node. `RecurrentState.holding` takes it.

        Returns:
            The output [B, T, H], and `entry` with these nodes in its scratch.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `over_tree`.")

    def over_packed_rows(self, x: Array, positions: Array) -> Array:
        """Training's pass, with no cache: [B, T, H], from `x` [B, T, H]. A sample begins where `positions` is 0."""
        raise NotImplementedError(f"{type(self).__name__} must define `over_packed_rows`.")

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        """[B, T, H], from `x` [B, T, H] at `positions` [B, T], by whichever of the two passes `attend` runs."""
        x, positions = attend.unpack(x), attend.unpack(positions)
        passes = partial(self.over_tree, x, positions), partial(self.over_packed_rows, x, positions)
        return attend.pack(attend.mix(self.index, *passes))
