"""The top k in C++."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.top_k import reference


def top_log_probs(logits: Array, count: int) -> tuple[Array, Array]:
    if not (count and native.can_run(logits)):
        return reference.top_log_probs(logits, count)
    results = [jax.ShapeDtypeStruct((len(logits), count), dtype) for dtype in (jnp.float32, jnp.int32)]
    return native.call("top_k", results, logits)
