"""Span attention as dense XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.common import precision_for


def _product(subscripts: str, first: Array, second: Array) -> Array:
    precision = precision_for(first.dtype)
    return jnp.einsum(subscripts, first, second, precision=precision, preferred_element_type=jnp.float32)


def _scores(queries: Array, keys: Array, first: Array, last: Array) -> Array:
    slots = jnp.arange(keys.shape[2])
    visible = (first[:, None, :, None] <= slots) & (slots <= last[:, None, :, None])
    return jnp.where(visible, _product("bhmd,bhsd->bhms", queries, keys), -jnp.inf)


def forward(queries: Array, keys: Array, values: Array, first: Array, last: Array) -> tuple[Array, Array]:
    scores = _scores(queries, keys, first, last)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    out = _product("bhms,bhsd->bhmd", weights.astype(values.dtype), values) / total
    return out.astype(queries.dtype), (peak + jnp.log(total))[..., 0]


def backward(
    queries: Array, keys: Array, values: Array, first: Array, last: Array, lse: Array, d_out: Array, shift: Array
) -> tuple[Array, Array, Array]:
    def over_queries(small: Array, large: Array) -> Array:
        # Left to itself XLA transposes the large one, which on a CPU costs more than the product.
        turned = lax.optimization_barrier(small.swapaxes(2, 3))
        return lax.optimization_barrier(_product("bhdm,bhms->bhds", turned, large)).swapaxes(2, 3)

    weights = jnp.exp(_scores(queries, keys, first, last) - lse[..., None])
    d_scores = (weights * (_product("bhmd,bhsd->bhms", d_out, values) - shift[..., None])).astype(keys.dtype)
    d_queries = _product("bhms,bhsd->bhmd", d_scores, keys)
    gradients = d_queries, over_queries(queries, d_scores), over_queries(d_out, weights.astype(keys.dtype))
    return jax.tree.map(lambda gradient: gradient.astype(keys.dtype), gradients)
