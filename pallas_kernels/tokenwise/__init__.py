"""The steps between a layer's products. On a CPU each is one call of the C++, which XLA need not compile."""

from functools import partial

import jax
from jaxtyping import Array, Float

from pallas_kernels.native import or_reference
from pallas_kernels.tokenwise import native, reference


@partial(jax.jit, static_argnames="eps")
def rms_norm(x: Float[Array, "*B H"], weight: Float[Array, "H"], eps: float) -> Float[Array, "*B H"]:
    """`weight * x / sqrt(mean(x ** 2) + eps)`, normalised in float32."""
    return or_reference(partial(native.rms_norm, eps=eps), partial(reference.rms_norm, eps=eps), x, weight)


def rotate_halves(
    heads: Float[Array, "B T H D"], cos: Float[Array, "B T 1 D/2"], sin: Float[Array, "B T 1 D/2"]
) -> Float[Array, "B T H D"]:
    """Each channel of a head's first half is turned together with the same channel of its second."""
    is_usual = heads.ndim == 4 and cos.shape[:-1] == (*heads.shape[:2], 1)
    return or_reference(native.rotate_halves if is_usual else None, reference.rotate_halves, heads, cos, sin)


@jax.jit
def swiglu(both: Float[Array, "*B 2 F"]) -> Float[Array, "*B F"]:
    """`silu(gate) * up`, from the two stacked."""
    return or_reference(native.swiglu, reference.swiglu, both)
