"""The steps between a layer's products. On a CPU each is one call of the C++, which XLA need not compile."""

from collections.abc import Callable
from functools import partial

import jax
from jaxtyping import Array, Float

from pallas_kernels.native import can_run
from pallas_kernels.tokenwise import native, reference


@partial(jax.jit, static_argnames="eps")
def rms_norm(x: Float[Array, "*B H"], weight: Float[Array, "H"], eps: float) -> Float[Array, "*B H"]:
    """`weight * x / sqrt(mean(x ** 2) + eps)`, normalised in float32."""
    return _fastest(partial(native.rms_norm, eps=eps), partial(reference.rms_norm, eps=eps), x, weight)


def rotate_halves(
    heads: Float[Array, "B T H D"], cos: Float[Array, "B T 1 D/2"], sin: Float[Array, "B T 1 D/2"]
) -> Float[Array, "B T H D"]:
    """Each channel of a head's first half is turned together with the same channel of its second."""
    is_usual = heads.ndim == 4 and cos.shape[:-1] == (*heads.shape[:2], 1)
    return _fastest(native.rotate_halves if is_usual else None, reference.rotate_halves, heads, cos, sin)


@jax.jit
def swiglu(both: Float[Array, "*B 2 F"]) -> Float[Array, "*B F"]:
    """`silu(gate) * up`, from the two stacked."""
    return _fastest(native.swiglu, reference.swiglu, both)


def _fastest(in_cpp: Callable[..., Array] | None, in_xla: Callable[..., Array], *arrays: Array) -> Array:
    """The C++ where it can run. Derivatives and `vmap` go through the reference."""
    if in_cpp is None or not can_run(*arrays):
        return in_xla(*arrays)
    batchable = jax.custom_batching.custom_vmap(lambda *own: in_cpp(*own))
    batchable.def_vmap(lambda _, mapped, *own: (jax.vmap(in_xla, [0 if one else None for one in mapped])(*own), True))
    run = jax.custom_jvp(lambda *own: batchable(*own))
    run.defjvp(lambda primals, tangents: jax.jvp(in_xla, primals, tangents))
    return run(*arrays)
