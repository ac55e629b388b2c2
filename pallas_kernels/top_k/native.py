"""The top k in C++."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.top_k import reference


def top_log_probs(logits: Array, count: int) -> tuple[Array, Array]:
    return top(logits, count, True) if count and native.can_run(logits) else reference.top_log_probs(logits, count)


def top(values: Array, count: int, as_log_probs: bool = False) -> tuple[Array, Array]:
    results = tuple(jax.ShapeDtypeStruct((*values.shape[:-1], count), dtype) for dtype in (jnp.float32, jnp.int32))
    return tuple(native.call("top_k", results, values, as_log_probs=as_log_probs))


def argmax(values: Array) -> Array:
    return native.call("argmax", jax.ShapeDtypeStruct(values.shape[:-1], jnp.int32), values)
