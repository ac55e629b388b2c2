"""A drafter's likeliest tokens, straight from its logits."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.back_ends import Kernel, implementation
from pallas_kernels.native import or_reference
from pallas_kernels.top_k import native, reference

MOST_IN_KERNEL = 32  # The kernel finds them one at a time, so for more XLA's sort is the better way.
_MOST_IN_CPP = 256  # It sorts by insertion.


@partial(jax.jit, static_argnames=("count", "kernel"))
def top_log_probs(
    logits: Float[Array, "B W C"], count: int, kernel: Kernel = "xla"
) -> tuple[Float[Array, "B W count"], Int[Array, "B W count"]]:
    """The `count` largest values of `log_softmax(logits)`, best first, and their columns. The lower wins a tie.

    Where there are too few columns, or a logit is NaN, the values are minus infinity.
    """
    back_end = implementation("top_k", kernel if count <= MOST_IN_KERNEL else "xla")
    found = back_end.top_log_probs(logits.reshape(-1, logits.shape[-1]), count)
    return jax.tree.map(lambda array: array.reshape(*logits.shape[:-1], count), tuple(found))


@partial(jax.jit, static_argnames="count")
def top(values: Float[Array, "*B C"], count: int) -> tuple[Float[Array, "*B count"], Int[Array, "*B count"]]:
    """`lax.top_k` of values with no NaN, padded with minus infinity if there are fewer than `count`."""
    in_cpp = partial(native.top, count=count) if 0 < count <= _MOST_IN_CPP else None
    return or_reference(in_cpp, partial(reference.top, count=count), values)


@jax.jit
def argmax(values: Float[Array, "*B C"]) -> Int[Array, "*B"]:
    """As `jnp.argmax` over the last axis, but quick on a CPU. A row with a NaN gives its last column."""
    return or_reference(native.argmax, reference.argmax, values)
