"""Span attention and its gradient as Mosaic GPU kernels for Hopper, in bfloat16.

A program holds one block of queries or keys in shared memory, and streams past it the blocks of the other kind that
some span joins it to. It sums one result only, since two would not fit in its registers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.common import MASKED, round_up
from pallas_kernels.hopper import across, product, product_through
from pallas_kernels.span_attention.padding import forward_results, padded, unpadded

BLOCK, STAGES = 64, 2


class _Program:
    """One program's view of the operands. Its scores have a row for each of its own queries or keys."""

    def __init__(self, refs: dict[str, Any], own: Sequence[str], streamed: Sequence[str], scratch: Any):
        self.refs, self.holds_queries = refs, "queries" in own
        self.row, self.head, self.block, self.part = map(lax.axis_index, ("row", "head", "block", "columns"))
        self.own, stages, self.stored, own_arrived, arrived = scratch
        self.width = hopper.output_columns(stages[0].shape[-1])
        first, end = (refs[name][self.row, self.block] for name in ("first_block", "end_block"))
        self.pipeline = hopper.Pipeline(
            lambda index: [self.window(refs[name], index) for name in streamed], stages, arrived, first, end
        )
        for name, buffer in zip(own, self.own, strict=True):
            plgpu.copy_gmem_to_smem(self.window(refs[name], self.block), buffer, own_arrived)
        self.pipeline.start()
        plgpu.barrier_wait(own_arrived)

    def window(self, ref: Any, index: Array) -> Any:
        rows = pl.ds(index * BLOCK, BLOCK)
        return ref.at[self.row, rows] if len(ref.shape) == 2 else ref.at[self.row, self.head, rows]

    def columns(self, ref: Any) -> Any:
        return ref if ref.shape[1] == self.width else ref.at[:, pl.ds(self.part * self.width, self.width)]

    def per_query(self, name: str, index: Array, scores: Array) -> Array:
        if self.holds_queries:
            return across(hopper.load(self.window(self.refs[name], self.block), hopper.COLUMN), scores)
        return hopper.down(hopper.load(self.window(self.refs[name], index), hopper.ROW), scores)

    def scores(self, index: Array, other: Any) -> Array:
        scores = product(self.own[0], other.transpose((1, 0)))
        slots = (index if self.holds_queries else self.block) * BLOCK + hopper.iota(scores, int(self.holds_queries))
        first, last = (self.per_query(name, index, scores) for name in ("first", "last"))
        return jnp.where((first <= slots) & (slots <= last), scores, MASKED)

    def over_blocks(self, add: Callable[..., Any], carry: Any) -> Any:
        def visit(index: Array, carry: Any) -> Any:
            carry = add(index, carry, *self.pipeline.wait_for(index))
            self.pipeline.release(index)
            return carry

        return lax.fori_loop(self.pipeline.first, self.pipeline.end, visit, carry)

    def store(self, ref: Any, result: Array) -> None:
        hopper.store(self.columns(self.window(ref, self.block)), result)


def _forward(program: _Program, out_ref: Any, lse_ref: Any) -> None:
    def add(index: Array, carry: tuple[Array, ...], keys: Any, values: Any) -> tuple[Array, ...]:
        (peak, total, out), scores = carry, program.scores(index, keys)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - across(new_peak, scores)), jnp.exp(peak - new_peak)
        out = out * across(decay, out) + product_through(program.stored, weights, program.columns(values))
        return new_peak, total * decay + weights.sum(axis=1), out

    zeros = hopper.zeros((BLOCK,))
    peak, total, out = program.over_blocks(add, (zeros + MASKED, zeros, hopper.zeros((BLOCK, program.width))))
    program.store(out_ref, out / across(total, out))

    @pl.when(program.part == 0)
    def _() -> None:
        hopper.store(program.window(lse_ref, program.block), peak + jnp.log(total))


def _gradient(program: _Program, result_ref: Any, of_values: bool = False) -> None:
    """The gradient of the program's own queries or keys, or of those keys' values."""

    def add(index: Array, total: Array, paired: Any, other: Any) -> Array:
        # `paired` makes scores with the program's own block. `other` is the values or the output's gradient.
        scores = program.scores(index, paired)
        weights = jnp.exp(scores - program.per_query("lse", index, scores))
        if of_values:
            return total + product_through(program.stored, weights, program.columns(other))
        d_weights = product(program.own[1], other.transpose((1, 0))) - program.per_query("shift", index, scores)
        return total + product_through(program.stored, weights * d_weights, program.columns(paired))

    program.store(result_ref, program.over_blocks(add, hopper.zeros((BLOCK, program.width))))


def _blocks_to_visit(first: Array, last: Array, key_blocks: int, holds_queries: bool) -> tuple[Array, Array]:
    """For each program, the first block of the other kind that it shares a span with, and the one after the last."""
    low, high = (bound.reshape(len(bound), -1, BLOCK) // BLOCK for bound in (first, last))
    low, high = low.min(axis=-1), high.max(axis=-1)
    if holds_queries:
        return low, high + 1
    own, queries = jnp.arange(key_blocks)[:, None], jnp.arange(low.shape[1])
    joined = (low[:, None] <= own) & (own <= high[:, None])
    return jnp.where(joined, queries, len(queries)).min(axis=-1), jnp.where(joined, queries + 1, 0).max(axis=-1)


def _launch(
    body: Callable[..., None], own: Sequence[str], streamed: Sequence[str], operands: Sequence[Array], results: Any
) -> list[Array]:
    size = max(operand.shape[-1] for operand in operands[1:3])  # Keys and values are padded alike.
    size = round_up(size, 64 if size <= 128 else 128)
    names = "queries", "keys", "values", "first", "last", "lse", "d_out", "shift"
    pad = partial(padded, block=BLOCK, columns_for=lambda _: size)
    arrays = {name: pad(operand) for name, operand in zip(names, operands, strict=False)}
    arrays["first_block"], arrays["end_block"] = _blocks_to_visit(
        arrays["first"], arrays["last"], arrays["keys"].shape[2] // BLOCK, "queries" in own
    )
    shapes = [jax.eval_shape(pad, result) for result in results]

    def kernel(refs: dict[str, Any], *rest: Any) -> None:
        body(_Program(refs, own, streamed, rest[len(shapes) :]), *rest[: len(shapes)])

    scratch = (
        [hopper.tiled((BLOCK, size), size) for _ in own],
        [hopper.tiled((STAGES, BLOCK, size), size) for _ in streamed],
        hopper.tiled((BLOCK, BLOCK), size),
        plgpu.Barrier(num_arrivals=len(own)),
        plgpu.Barrier(num_arrivals=len(streamed), num_barriers=STAGES),
    )
    batch, heads, length, _ = shapes[0].shape
    grid = {"row": batch, "head": heads, "block": length // BLOCK, "columns": size // hopper.output_columns(size)}
    outputs = hopper.launcher("span_attention", kernel, grid, scratch, tuple(shapes))(arrays)
    return [unpadded(output, result) for output, result in zip(outputs, results, strict=True)]


def forward(*operands: Array) -> tuple[Array, ...]:
    results = forward_results(operands[0], operands[2])
    return tuple(_launch(_forward, ["queries"], ["keys", "values"], operands, results))


def backward(*operands: Array) -> tuple[Array, ...]:
    queries, keys, values = operands[:3]
    return (
        *_launch(_gradient, ["queries", "d_out"], ["keys", "values"], operands, [queries]),
        *_launch(_gradient, ["keys", "values"], ["queries", "d_out"], operands, [keys]),
        *_launch(partial(_gradient, of_values=True), ["keys"], ["queries", "d_out"], operands, [values]),
    )
