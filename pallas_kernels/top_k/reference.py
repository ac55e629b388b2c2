"""The top k in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_MOST_TO_COUNT = 128


def top_log_probs(logits: Array, count: int) -> tuple[Array, Array]:
    return top(jnp.nan_to_num(jax.nn.log_softmax(logits), nan=-jnp.inf, neginf=-jnp.inf), count)


def top(values: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k` of values with no NaN, padded with minus infinity if there are fewer than `count`."""
    missing = max(0, count - values.shape[-1])
    padded = jnp.pad(values.reshape(-1, values.shape[-1]), ((0, 0), (0, missing)), constant_values=-jnp.inf)
    if padded.shape[-1] <= _MOST_TO_COUNT:
        best, places = _top_by_counting(padded, count)
    else:
        # The barriers keep XLA from turning this into a full sort. One barrier on the pair aborts it on a mesh.
        best, places = map(lax.optimization_barrier, lax.top_k(padded, count))
    shape = (*values.shape[:-1], count)
    return best.reshape(shape), jnp.minimum(places, values.shape[-1] - 1).reshape(shape)


def _top_by_counting(values: Array, count: int) -> tuple[Array, Array]:
    """A value's rank is the number that come before it. Unlike a sort, this fuses with the work around it."""
    places, own, other = jnp.arange(values.shape[-1]), values[:, :, None], values[:, None, :]
    ranks = ((other > own) | ((other == own) & (places < places[:, None]))).sum(axis=-1)
    best = jnp.where(ranks[:, None] == jnp.arange(count)[:, None], places, 0).sum(axis=-1)
    return jnp.take_along_axis(values, best, axis=-1, mode="promise_in_bounds"), best


def argmax(values: Array) -> Array:
    """Two plain reductions, which a CPU vectorises."""
    last = values.shape[-1] - 1
    return jnp.where(values == values.max(axis=-1, keepdims=True), jnp.arange(last + 1), last).min(axis=-1)
