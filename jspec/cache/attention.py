"""What a layer is handed as `attend`, and its form for a pass over a cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jspec.cache.recurrent import is_state
from jspec.common.errors import JspecError, require
from jspec.common.sharding import still_to_split
from pallas_kernels.back_ends import Kernel

TreePass = Callable[[Any, Array, Array], tuple[Array, Any]]  # A mixer's, from its entry, the mask and the offset on.


class Attend(Protocol):
    """One pass of some layers, which decides what each token sees.

    A layer is handed one, which is how one definition serves decoding, with a cache, and training, without one.
    Llama's layer only calls it, so a plain function will do there. A subclass inherits the other members.
    """

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array, sinks: Array | None = None) -> Array:
        """Attention's output [B, T, Hq, D], for `queries` of that shape and `keys` and `values` [B, T, Hkv, D]. In
        latent attention the values, and so the output, have a smaller D.
        """

    def mix(self, layer: int, over_tree: TreePass, over_packed_rows: Callable[[], Array]) -> Array:
        """The output of any other mixer, by whichever of its two passes suits this one."""
        raise JspecError(f"Layer {layer} of the head is recurrent, but only heads of attention layers can be trained.")

    def unpack(self, x: Array) -> Array:
        """`x`, which is laid out as the layers' input is, by row: [B, T, ...]. Only a packed pass changes it."""
        return x

    def pack(self, x: Array) -> Array:
        """`x` [B, T, ...], laid out as the layers' input is."""
        return x

    def note_experts(self, layer: int, is_used: Bool[Array, "B E"]) -> None:
        """Hear which experts each row has used. Only a cache keeps count."""
        return

    @property
    def devices(self) -> tuple[Kernel, Mesh | None]:
        """The back end and the mesh that the pass runs on."""
        return "xla", None


@dataclass
class CachedAttention(Attend):
    """Attention over a `KVCache`, for one pass of T new tokens. Give it to each layer as `attend`, then read its
    `cache`.

    In `observe`, use `CachedAttention(cache, causal_mask(B, T))` and then `advance` the cache. In the `expand`
    function of `grow`, use `CachedAttention(cache, frontier.mask, frontier.offset)` and do not advance it.
    """

    cache: Any
    """A `KVCache`, or a model's `init_cache`. Each layer's call replaces it with one that holds the new tokens."""
    mask: Bool[Array, "B T N"]
    """Which of the first N scratch slots each new token sees. It always sees the final tokens."""
    offset: Array | int = 0
    """The scratch slot of the first new token."""

    def __call__(self, layer: int, queries: Array, keys: Any, values: Any, sinks: Array | None = None) -> Array:
        """Write `keys` and `values` [B, T, Hkv, D] for the layer numbered `layer`, and attend with `queries` [B, T,
        Hq, D]. The result has their shape. `sinks` [B, Hq] are logits that join each softmax, and have no value.
        With None for `keys` and `values` it writes nothing, and reads what that layer wrote in this pass.
        """
        mixed, self.cache = self.cache.attend(layer, queries, keys, values, self.mask, self.offset_by_row, sinks)
        return mixed

    def mix(self, layer: int, over_tree: TreePass, over_packed_rows: Callable[[], Array]) -> Array:
        """For a `Mixer`: the output of `over_tree` on the entry of `layer`. `over_packed_rows` is for training."""
        entry = self.cache.layers[layer]
        # The cache would never gather, advance or empty any other array, which would then keep rejected tokens.
        require(
            all(map(is_state, jax.tree.leaves(entry, is_state))),
            f"Layer {layer} is recurrent, but its entry in the cache has an array outside a `RecurrentState`. Return "
            "only those from its mixer's `new_entry`, and make its cache with `Model.init_cache`.",
        )
        mixed, entry = over_tree(entry, self.mask, self.offset_by_row)
        self.cache = self.cache.with_entries({layer: entry})
        return mixed

    def note_experts(self, layer: int, is_used: Bool[Array, "B E"]) -> None:
        """If the cache counts the experts of this `layer`, count those that `is_used` [B, E] marks in each row."""
        if layer in self.cache.experts:
            self.cache = self.cache.replace(experts=self.cache.experts | {layer: is_used.sum(axis=-1)})

    @property
    def devices(self) -> tuple[Kernel, Mesh | None]:
        """The back end and the mesh that the pass runs on."""
        return self.cache.kernel, still_to_split(self.cache.mesh)

    @cached_property
    def offset_by_row(self) -> Int[Array, "B"]:
        """[B], `offset` for each row."""
        return jnp.broadcast_to(self.offset, self.cache.length.shape)


def causal_mask(batch: int, length: int) -> Bool[Array, "B T T"]:
    """[B, T, T] for `batch` rows of `length` tokens: each token sees itself and those before it."""
    return jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
