"""The two forms of a round's loops, which give the same tokens and rounds up to rounding.

"loops" end as soon as they can, which suits a CPU. A GPU must stop and ask the host at every test of such a loop, so
"unrolled" does a fixed amount of work instead, and XLA can capture the whole round in a CUDA graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.core.tree import Tree

ControlFlow = Literal["loops", "unrolled"]
MOST_UNROLLED = 16  # Turns. Past this, a loop with a fixed count stays a loop, to bound the time to compile.
T = TypeVar("T")

_EVERY_FORM = {
    # XLA counts a conditional as one launch, whatever it holds, and by default makes no graph of fewer than five.
    "xla_gpu_graph_min_graph_size": 1,
    # The first pass splits a product's sum over programs. Their partial results cost a layer two launches and 23 MB.
    # The second counts a large pool twice, and then runs each layer's first product again to save memory.
    "xla_disable_hlo_passes": "splitk-rewriter,rematerialization",
    # XLA would run a graph launch by launch under the profiler, with a host wait at each conditional.
    "xla_enable_command_buffers_during_profiling": True,
}
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
GPU_OPTIONS = {"unrolled": _EVERY_FORM, "loops": _EVERY_FORM | {"xla_gpu_enable_command_buffer": _IN_GRAPHS}}


def repeat(
    body: Callable[[T, Array], tuple[T, Any]], carry: T, start: int, stop: int, form: ControlFlow
) -> tuple[T, Any]:
    """`lax.scan` over a range, with no loop left in the unrolled form unless the range is long."""
    return lax.scan(body, carry, jnp.arange(start, stop), unroll=form == "unrolled" and stop - start <= MOST_UNROLLED)


def while_loop(test: Callable[[T], Array], body: Callable[[T], T], carry: T, most_turns: int, form: ControlFlow) -> T:
    """`lax.while_loop` for a loop that ends within `most_turns`. `body` must be harmless after it has ended."""
    if form == "loops":
        return lax.while_loop(test, body, carry)

    def turn(carry: T, _: Array) -> tuple[T, None]:
        return jax.tree.map(partial(jnp.where, test(carry)), body(carry), carry), None

    return repeat(turn, carry, 0, most_turns, form)[0]


def by_node(function: Callable[[Array], Array], tree: Tree, form: ControlFlow) -> Callable[[Array], Array]:
    """`function` of a node. The unrolled form computes it for all nodes at once, and then looks it up."""
    return jax.vmap(function)(jnp.arange(tree.size)).__getitem__ if form == "unrolled" else function


def descend(tree: Tree, visit: Callable[[Array], tuple[Array, T]], form: ControlFlow) -> tuple[Int[Array, ""], T]:
    """Walk down from the root. `visit(node)` gives the child to go on to, or 0 to stop, and a result.

    Returns the last node and its result. The unrolled form visits every node at once.
    """
    if form == "unrolled":
        nodes = jnp.arange(tree.size)
        chosen, results = jax.vmap(visit)(nodes)
        on_route = (chosen[jnp.maximum(tree.parents, 0)] == nodes) | (nodes == 0)
        last = jnp.where((on_route | ~tree.ancestors()).all(axis=-1), nodes, 0).max()
        return last, jax.tree.map(lambda array: array[last], results)

    def go_on(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        node = jnp.maximum(carry[1], 0)
        return node, *visit(node)

    root, before_root = jnp.int32(0), jnp.int32(-1)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, root)[1])
    last, _, result = lax.while_loop(lambda carry: carry[1] != 0, go_on, (root, before_root, blank))
    return last, result
