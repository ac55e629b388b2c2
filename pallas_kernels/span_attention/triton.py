"""Span attention and its gradient as Pallas Triton kernels, which never store the scores.

A program takes one block of queries, or for the gradients of keys and values one block of keys, and
visits only the blocks of the other kind that some span joins it to.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import MASKED, column_pieces, dot, on_cpu, triton_width
from pallas_kernels.span_attention.padding import forward_results, padded, unpadded

STEP = 32  # Rows for each turn of a program's loop. More would spill registers.


Pieces = list[Array]  # A matrix, cut by `column_pieces`.


def _read(ref: Any, rows: Any = slice(None)) -> Pieces:
    return [ref[rows, pl.ds(*piece)] for piece in column_pieces(ref.shape[1])]


def _write(ref: Any, pieces: Pieces) -> None:
    for piece, array in zip(column_pieces(ref.shape[1]), pieces, strict=True):
        ref[:, pl.ds(*piece)] = array.astype(ref.dtype)


def _zeros(ref: Any) -> Pieces:
    return [jnp.zeros((ref.shape[0], count), jnp.float32) for _, count in column_pieces(ref.shape[1])]


def _scores(first: Pieces, second: Pieces) -> Array:
    return reduce(jnp.add, (dot(one, other.T) for one, other in zip(first, second, strict=True)))


def _plus(total: Pieces, weights: Array, pieces: Pieces) -> Pieces:
    return [part + dot(weights, piece) for part, piece in zip(total, pieces, strict=True)]


def _visible(first: Array, last: Array, slots: Array) -> Array:
    return (first <= slots) & (slots <= last)


def _over_keys(first: Array, last: Array, keys_ref: Any, values_ref: Any, add: Callable[..., Any], carry: Any) -> Any:
    block = min(len(first), STEP)

    def visit(index: Array, carry: Any) -> Any:
        rows = pl.ds(index * block, block)
        visible = _visible(first[:, None], last[:, None], index * block + jnp.arange(block)[None, :])
        return add(carry, _read(keys_ref, rows), _read(values_ref, rows), visible)

    return lax.fori_loop(jnp.min(first) // block, jnp.max(last) // block + 1, visit, carry)


def _forward_kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, first_ref: Any, last_ref: Any, out_ref: Any, lse_ref: Any
) -> None:
    queries = _read(queries_ref)

    def add(carry: tuple[Array, Array, Pieces], keys: Pieces, values: Pieces, visible: Array) -> Any:
        peak, total, out = carry
        scores = jnp.where(visible, _scores(queries, keys), MASKED)
        new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        out = _plus([part * decay[:, None] for part in out], weights, values)
        return new_peak, total * decay + jnp.sum(weights, axis=1), out

    zeros = jnp.zeros(lse_ref.shape, jnp.float32)
    empty = zeros + MASKED, zeros, _zeros(out_ref)
    peak, total, out = _over_keys(first_ref[...], last_ref[...], keys_ref, values_ref, add, empty)
    _write(out_ref, [part / total[:, None] for part in out])
    lse_ref[...] = peak + jnp.log(total)


def _queries_kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, first_ref: Any, last_ref: Any, lse_ref: Any, d_out_ref: Any,
    shift_ref: Any, d_queries_ref: Any,
) -> None:  # fmt: skip
    queries, d_out, lse, shift = _read(queries_ref), _read(d_out_ref), lse_ref[...], shift_ref[...]

    def add(d_queries: Pieces, keys: Pieces, values: Pieces, visible: Array) -> Pieces:
        weights = jnp.where(visible, jnp.exp(_scores(queries, keys) - lse[:, None]), 0)
        return _plus(d_queries, weights * (_scores(d_out, values) - shift[:, None]), keys)

    _write(d_queries_ref, _over_keys(first_ref[...], last_ref[...], keys_ref, values_ref, add, _zeros(d_queries_ref)))


def _keys_kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, first_ref: Any, last_ref: Any, lse_ref: Any, d_out_ref: Any,
    shift_ref: Any, d_keys_ref: Any, d_values_ref: Any,
) -> None:  # fmt: skip
    keys, values, block = _read(keys_ref), _read(values_ref), keys_ref.shape[0]
    start, step = pl.program_id(2) * block, min(block, STEP)

    def visit(index: Array, carry: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
        rows = pl.ds(index * step, step)
        first, last = first_ref[rows], last_ref[rows]

        def add(carry: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
            queries, d_out = _read(queries_ref, rows), _read(d_out_ref, rows)
            visible = _visible(first[None, :], last[None, :], start + jnp.arange(block)[:, None])
            weights = jnp.where(visible, jnp.exp(_scores(keys, queries) - lse_ref[rows][None, :]), 0)
            d_scores = weights * (_scores(values, d_out) - shift_ref[rows][None, :])
            return _plus(carry[0], d_scores, queries), _plus(carry[1], weights, d_out)

        return lax.cond((jnp.min(first) < start + block) & (jnp.max(last) >= start), add, lambda same: same, carry)

    d_keys, d_values = lax.fori_loop(0, queries_ref.shape[0] // step, visit, (_zeros(keys_ref), _zeros(values_ref)))
    _write(d_keys_ref, d_keys)
    _write(d_values_ref, d_values)


def _columns_for(size: int) -> int:
    return sum(triton_width(count) for _, count in column_pieces(size))


def _launch(kernel: Callable[..., None], split: str, operands: Sequence[Array], results: Sequence[Any]) -> list[Array]:
    """Run a program for each block of the axis `split`: "m" for queries or "s" for keys. Results lie along it."""
    width = max(_columns_for(operand.shape[-1]) for operand in operands[1:3])
    # Full-precision float32 runs outside the tensor cores and needs far more registers.
    is_large = operands[0].dtype == jnp.float32 or width > 256
    block, warps = (16, 8) if is_large else (64, 4) if width <= 128 else (32, 8)
    if split == "s" and width > 64:
        warps = 8  # Two wide sums would spill from fewer.
    pad = partial(padded, block=block, columns_for=_columns_for)

    def spec(array: Any, axis: str) -> pl.BlockSpec:
        size, step = (block, 1) if axis == split else (array.shape[min(2, array.ndim - 1)], 0)
        if array.ndim == 2:
            return pl.BlockSpec((None, size), lambda b, h, i: (b, i * step))
        return pl.BlockSpec((None, None, size, *array.shape[3:]), lambda b, h, i: (b, h, i * step, 0)[: array.ndim])

    shapes = [jax.eval_shape(pad, result) for result in results]
    inputs = [pad(operand) for operand in operands]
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
    out, lse = _launch(_forward_kernel, "m", operands, forward_results(operands[0], operands[2]))
    return out, lse


def backward(*operands: Array) -> tuple[Array, ...]:
    launch = partial(_launch, operands=operands)
    return *launch(_queries_kernel, "m", results=operands[:1]), *launch(_keys_kernel, "s", results=operands[1:3])
