"""Span attention and its gradient as Pallas Triton kernels, which never store the scores.

A program takes one block of queries, or for the gradients of keys and values one block of keys, and
visits only the blocks of the other kind that some span joins it to.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import MASKED, dot, on_cpu, power_of_2_from
from pallas_kernels.span_attention.padding import padded, unpadded

STEP = 32  # Rows for each turn of a program's loop. More would spill registers.


def _visible(first: Array, last: Array, slots: Array) -> Array:
    return (first <= slots) & (slots <= last)


def _over_keys(first: Array, last: Array, keys_ref: Any, values_ref: Any, add: Callable[..., Any], carry: Any) -> Any:
    block = min(len(first), STEP)

    def visit(index: Array, carry: Any) -> Any:
        window = pl.ds(index * block, block), slice(None)
        visible = _visible(first[:, None], last[:, None], index * block + jnp.arange(block)[None, :])
        return add(carry, keys_ref[window], values_ref[window], visible)

    return lax.fori_loop(jnp.min(first) // block, jnp.max(last) // block + 1, visit, carry)


def _forward_kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, first_ref: Any, last_ref: Any, out_ref: Any, lse_ref: Any
) -> None:
    queries = queries_ref[...]

    def add(carry: tuple[Array, Array, Array], keys: Array, values: Array, visible: Array) -> tuple[Array, ...]:
        peak, total, out = carry
        scores = jnp.where(visible, dot(queries, keys.T), MASKED)
        new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        return new_peak, total * decay + jnp.sum(weights, axis=1), out * decay[:, None] + dot(weights, values)

    zeros = jnp.zeros(len(queries), jnp.float32)
    empty = zeros + MASKED, zeros, jnp.zeros(queries.shape, jnp.float32)
    peak, total, out = _over_keys(first_ref[...], last_ref[...], keys_ref, values_ref, add, empty)
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)
    lse_ref[...] = peak + jnp.log(total)


def _queries_kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, first_ref: Any, last_ref: Any, lse_ref: Any, d_out_ref: Any,
    shift_ref: Any, d_queries_ref: Any,
) -> None:  # fmt: skip
    queries, d_out, lse, shift = queries_ref[...], d_out_ref[...], lse_ref[...], shift_ref[...]

    def add(d_queries: Array, keys: Array, values: Array, visible: Array) -> Array:
        weights = jnp.where(visible, jnp.exp(dot(queries, keys.T) - lse[:, None]), 0)
        return d_queries + dot(weights * (dot(d_out, values.T) - shift[:, None]), keys)

    zeros = jnp.zeros(queries.shape, jnp.float32)
    d_queries = _over_keys(first_ref[...], last_ref[...], keys_ref, values_ref, add, zeros)
    d_queries_ref[...] = d_queries.astype(d_queries_ref.dtype)


def _keys_kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, first_ref: Any, last_ref: Any, lse_ref: Any, d_out_ref: Any,
    shift_ref: Any, d_keys_ref: Any, d_values_ref: Any,
) -> None:  # fmt: skip
    keys, values = keys_ref[...], values_ref[...]
    block, step = len(keys), min(len(keys), STEP)
    start = pl.program_id(2) * block

    def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = pl.ds(index * step, step)
        first, last = first_ref[rows], last_ref[rows]

        def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            queries, d_out = queries_ref[rows, :], d_out_ref[rows, :]
            visible = _visible(first[None, :], last[None, :], start + jnp.arange(block)[:, None])
            weights = jnp.where(visible, jnp.exp(dot(keys, queries.T) - lse_ref[rows][None, :]), 0)
            d_scores = weights * (dot(values, d_out.T) - shift_ref[rows][None, :])
            return carry[0] + dot(d_scores, queries), carry[1] + dot(weights, d_out)

        return lax.cond((jnp.min(first) < start + block) & (jnp.max(last) >= start), add, lambda same: same, carry)

    zeros = jnp.zeros(keys.shape, jnp.float32)
    d_keys, d_values = lax.fori_loop(0, queries_ref.shape[0] // step, visit, (zeros, zeros))
    d_keys_ref[...], d_values_ref[...] = d_keys.astype(keys.dtype), d_values.astype(values.dtype)


def _launch(kernel: Callable[..., None], split: str, operands: Sequence[Array], results: Sequence[Any]) -> list[Array]:
    """Run a program for each block of the axis `split`: "m" for queries or "s" for keys. Results lie along it."""
    width = max(16, power_of_2_from(operands[0].shape[-1]))
    # Full-precision float32 runs outside the tensor cores and needs far more registers.
    block, warps = (16, 8) if operands[0].dtype == jnp.float32 else (64, 4) if width <= 128 else (32, 8)
    if split == "s" and width > 64:
        warps = 8  # Two wide sums would spill from fewer.

    def spec(array: Any, axis: str) -> pl.BlockSpec:
        size, step = (block, 1) if axis == split else (array.shape[min(2, array.ndim - 1)], 0)
        if array.ndim == 2:
            return pl.BlockSpec((None, size), lambda b, h, i: (b, i * step))
        return pl.BlockSpec((None, None, size, *array.shape[3:]), lambda b, h, i: (b, h, i * step, 0)[: array.ndim])

    shapes = [jax.eval_shape(lambda array: padded(array, block, width), result) for result in results]
    inputs = [padded(operand, block, width) for operand in operands]
    outputs = pl.pallas_call(
        kernel,
        grid=(*shapes[0].shape[:2], shapes[0].shape[2] // block),
        in_specs=[spec(array, "s" if place in (1, 2) else "m") for place, array in enumerate(inputs)],
        out_specs=[spec(shape, split) for shape in shapes],
        out_shape=shapes,
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=2),
        interpret=on_cpu(),
        name=f"span_attention{kernel.__name__}",
    )(*inputs)
    return [unpadded(output, result) for output, result in zip(outputs, results, strict=True)]


def forward(*operands: Array) -> tuple[Array, Array]:
    results = operands[0], jax.ShapeDtypeStruct(operands[0].shape[:3], jnp.float32)
    out, lse = _launch(_forward_kernel, "m", operands, results)
    return out, lse


def backward(*operands: Array) -> tuple[Array, ...]:
    launch = partial(_launch, operands=operands)
    return *launch(_queries_kernel, "m", results=operands[:1]), *launch(_keys_kernel, "s", results=operands[1:3])
