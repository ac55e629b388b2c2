"""Matrix products in which each tile of rows has weights of its own, as in a mixture of experts.

Only the weights of tiles in use are read. `jax.lax.ragged_dot` is not used, since XLA expands it to a masked product
with every group's weights.
"""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.back_ends import Kernel, implementation
from pallas_kernels.grouped_product import reference
from pallas_kernels.half_width import is_half


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def grouped_product(
    tiles: Float[Array, "tiles rows in"],
    weights: Float[Array, "E out in"],
    groups: Int[Array, "tiles"],
    used: Int[Array, ""],
    kernel: Kernel = "xla",
) -> Float[Array, "tiles rows out"]:
    """`tiles[i] @ weights[groups[i]].T` for the first `used` tiles, and 0 for the rest.

    Only the C++ is quick with half-width weights, so it takes those whatever the `kernel`.
    """
    return implementation("grouped_product", "native" if is_half(weights) else kernel).product(
        tiles, weights, groups, used
    )


def _forward(
    tiles: Array, weights: Array, groups: Array, used: Array, kernel: Kernel
) -> tuple[Array, tuple[Array, ...]]:
    return grouped_product(tiles, weights, groups, used, kernel), (tiles, weights, groups, used)


def _backward(kernel: Kernel, saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    tiles, weights, groups, used = saved
    d_tiles = grouped_product(d_out, weights.swapaxes(1, 2), groups, used, kernel)
    d_weights = None if is_half(weights) else reference.weight_gradient(tiles, d_out, len(weights), groups, used)
    return d_tiles, d_weights, None, None


grouped_product.defvjp(_forward, _backward)
