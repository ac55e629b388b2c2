"""The caches of recurrent layers. A pass leaves the final state alone and notes what it would add, so a rejected token
never has to be taken back out.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.delta_rule import DeltaInputs, Writes, over_tree, state_after
from jspec.common.errors import require
from jspec.common.pytrees import Record, pick
from jspec.common.sharding import DATA, MODEL


class _Recurrent(Record):
    final: tuple[Array, ...]  # For each layer, what the final tokens have left.
    scratch: tuple[Any, ...]  # For each layer, a pytree of [B, N, ...] from the passes since, or None.

    def gather(self, path: Int[Array, "B P"]) -> Self:
        return self.replace(scratch=jax.tree.map(lambda array: pick(array, path), self.scratch))

    def advance(self, count: Int[Array, "B"]) -> Self:
        pairs = zip(self.final, self.scratch, strict=True)
        final = tuple(final if new is None else self._after(final, new, count) for final, new in pairs)
        return self.replace(final=final).with_scratch(0)

    def reset(self) -> Self:
        return self.replace(final=jax.tree.map(jnp.zeros_like, self.final)).with_scratch(0)

    def with_scratch(self, slots: int) -> Self:
        """One pass brings its own scratch. A tree that is grown over several needs its `slots` beforehand."""
        return self.replace(scratch=tuple(self._blank(final, slots) if slots else None for final in self.final))

    def _holding(self, layer: int, new: Any, mask: Bool[Array, "B T N"], offset: Int[Array, "B"]) -> Self:
        """The cache with `new` in a layer's scratch, from slot `offset` on."""
        if (held := self.scratch[layer]) is None:
            require(mask.shape[1] == mask.shape[2], "Call `with_scratch` on a recurrent cache before growing a tree.")
        else:
            write = jax.vmap(lambda rows, part, start: jax.lax.dynamic_update_slice_in_dim(rows, part, start, 0))
            new = jax.tree.map(lambda rows, part: write(rows, part, offset), held, new)
        return self.replace(scratch=(*self.scratch[:layer], new, *self.scratch[layer + 1 :]))

    def _after(self, final: Array, new: Any, count: Array) -> Array:
        raise NotImplementedError

    def _blank(self, final: Array, slots: int) -> Any:
        raise NotImplementedError


class ConvolutionCache(_Recurrent):
    """`final` is the last inputs of a causal convolution, [B, taps - 1, C]."""

    def latest(self, layer: int, inputs: Float[Array, "B T C"], mask: Array, offset: Array) -> tuple[Array, Self]:
        """[B, T, taps, C]: the inputs of each token's nearest ancestors, oldest first, and its own."""
        cache, past = self._holding(layer, inputs, mask, offset), self.final[layer].shape[1]
        on_path = jnp.pad(mask, ((0, 0), (0, 0), (past, 0)), constant_values=True)
        from_last = jnp.cumsum(on_path[..., ::-1], axis=-1)[..., ::-1]
        slots = (from_last[..., None, :] >= jnp.arange(past + 1, 0, -1)[:, None]).sum(axis=-1) - 1
        return pick(jnp.concatenate([self.final[layer], cache.scratch[layer]], axis=1), slots), cache

    def _after(self, final: Array, new: Array, count: Array) -> Array:
        return pick(jnp.concatenate([final, new], axis=1), count[:, None] + jnp.arange(final.shape[1]))

    def _blank(self, final: Array, slots: int) -> Array:
        return jnp.zeros((len(final), slots, final.shape[2]), final.dtype)


class DeltaCache(_Recurrent):
    """`final` is the state of a gated delta rule, [B, heads, K, V] in float32."""

    mesh_axes: ClassVar = (DATA, MODEL)

    def run(self, layer: int, inputs: DeltaInputs, mask: Array, offset: Array) -> tuple[Array, Self]:
        """[B, T, heads, V], each token's output."""
        among_new, earlier = mask, None
        if self.scratch[layer] is not None:
            among_new = jnp.take_along_axis(mask, offset[:, None, None] + jnp.arange(mask.shape[1]), axis=-1)
            earlier = self.scratch[layer], mask & (jnp.arange(mask.shape[2]) < offset[:, None, None])
        out, writes = over_tree(self.final[layer], inputs, among_new, earlier)
        return out, self._holding(layer, writes, mask, offset)

    def _after(self, final: Array, new: Writes, count: Array) -> Array:
        return state_after(final, new, jnp.arange(new.keys.shape[1]) < count[:, None])

    def _blank(self, final: Array, slots: int) -> Writes:
        batch, heads, *sizes = final.shape
        return Writes(*(jnp.zeros((batch, slots, heads, *size)) for size in (sizes[:1], sizes[1:], ())))
