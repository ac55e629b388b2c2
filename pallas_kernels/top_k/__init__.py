"""A drafter's likeliest tokens, straight from its logits."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.back_ends import Kernel, implementation

MOST_IN_KERNEL = 32  # The kernel finds them one at a time, so for more XLA's sort is the better way.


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
