"""The cache of a model whose layers are not all alike: one part for each kind."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, static
from pallas_kernels.back_ends import Kernel


class MixedCache(Record):
    parts: dict[str, Any]  # Each has `gather`, `advance`, `reset` and `with_scratch`.
    length: Int[Array, "B"]
    experts: dict[int, Int[Array, "B"]]  # For each layer that has experts, how many the last pass used.
    places: tuple[tuple[str, int], ...] = static()  # For each layer, its kind, and its number among those of that kind.
    kernel: Kernel = static()
    mesh: Mesh | None = static()

    def gather(self, path: Int[Array, "B P"]) -> "MixedCache":
        return self._each(lambda part: part.gather(path))

    def advance(self, count: Int[Array, "B"]) -> "MixedCache":
        return self._each(lambda part: part.advance(count)).replace(length=self.length + count)

    def reset(self) -> "MixedCache":
        return self._each(lambda part: part.reset()).replace(length=jnp.zeros_like(self.length))

    def with_scratch(self, slots: int) -> "MixedCache":
        return self._each(lambda part: part.with_scratch(slots))

    def attend(self, layer: int, *operands: Any) -> tuple[Array, "MixedCache"]:
        return self._run(self.places[layer][0], "attend", layer, operands)

    def latest(self, layer: int, *operands: Any) -> tuple[Array, "MixedCache"]:
        return self._run("convolution", "latest", layer, operands)

    def delta_rule(self, layer: int, *operands: Any) -> tuple[Array, "MixedCache"]:
        return self._run("recurrent", "run", layer, operands)

    def _run(self, kind: str, method: str, layer: int, operands: tuple[Any, ...]) -> tuple[Array, "MixedCache"]:
        result, part = getattr(self.parts[kind], method)(self.places[layer][1], *operands)
        return result, self.replace(parts=self.parts | {kind: part})

    def _each(self, change: Callable[[Any], Any]) -> "MixedCache":
        return self.replace(parts={kind: change(part) for kind, part in self.parts.items()})


def experts_used(cache: Any) -> Float[Array, "B"] | None:
    """The distinct experts that each row's last pass used, on average over the layers that have any."""
    counts = list(getattr(cache, "experts", {}).values())
    return jnp.stack(counts).mean(axis=0) if counts else None
