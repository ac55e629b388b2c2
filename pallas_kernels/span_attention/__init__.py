"""Differentiable attention in which each query sees one span of keys, as in packed training rows."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.back_ends import Kernel, implementation


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def span_attention(
    queries: Float[Array, "B Hkv M Dk"],
    keys: Float[Array, "B Hkv S Dk"],
    values: Float[Array, "B Hkv S Dv"],
    first: Int[Array, "B M"],
    last: Int[Array, "B M"],
    kernel: Kernel = "xla",
) -> tuple[Float[Array, "B Hkv M Dv"], Float[Array, "B Hkv M"]]:
    """Query m, already scaled, sees the keys from `first[b, m]` to `last[b, m]`, which must be one or more.

    Also gives the log-sum-exp of its scores, with which a caller can put more keys under the same softmax.
    """
    return _back_end(kernel, keys, values).forward(queries, keys, values, first, last)


def _back_end(kernel: Kernel, keys: Array, values: Array) -> ModuleType:
    return implementation("span_attention", kernel, head_size=max(keys.shape[-1], values.shape[-1]))


def _forward(*arguments: Any) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    out, lse = span_attention(*arguments)
    return (out, lse), (*arguments[:5], lse, out)


def _backward(kernel: Kernel, saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array | None, ...]:
    (*operands, out), (d_out, d_lse) = saved, cotangents
    # A score's gradient is its weight times (d_out . value - shift).
    operands += [d_out, (d_out.astype(jnp.float32) * out).sum(axis=-1) - d_lse]
    return *_back_end(kernel, *saved[1:3]).backward(*operands), None, None


span_attention.defvjp(_forward, _backward)
