"""A product of float32 rows with weights that may be stored at half the width. XLA has none on a CPU."""

from jaxtyping import Array, Float

from pallas_kernels.native import can_run
from pallas_kernels.product import native, reference


def product(x: Float[Array, "*B in"], weight: Float[Array, "*out in"]) -> Array:
    """`x @ weight.T` as [*B, *out], for a `weight` of floats or of `HALF` bits. It is the C++ wherever that can run."""
    if x.shape[-1] != weight.shape[-1]:
        raise TypeError(f"Rows of shape {x.shape} do not fit weights of shape {weight.shape}.")
    return (native if can_run(x, weight) else reference).product(x, weight)
