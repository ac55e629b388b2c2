"""What lossy rules share: pass or fail each guess, and keep the longest path of those that pass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.core.control_flow import ControlFlow
from jspec.core.tree import Tree


def longest_path(tree: Tree, of_children: Callable[[Array], Float[Array, "N"]], form: ControlFlow) -> Int[Array, ""]:
    """The last node of the longest path, and among equals the likeliest.

    `of_children(node)` gives the log-probabilities of that node's children that pass, and minus infinity elsewhere.
    """
    likelihood = _path_sums(tree, of_children, form)
    reached = jnp.where(likelihood > -jnp.inf, tree.depths(), -1)
    return jnp.where(reached == reached.max(), likelihood, -jnp.inf).argmax()


def _path_sums(tree: Tree, of_children: Callable[[Array], Array], form: ControlFlow) -> Array:
    """Each node's values summed from the root down. The loop visits only nodes whose sum is finite."""
    nodes = jnp.arange(tree.size)
    if form == "unrolled":
        own = jax.vmap(of_children)(nodes).max(axis=0)
        return jnp.where(tree.ancestors() & (nodes > 0), own, 0).sum(axis=-1)

    def visit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, sums = carry
        node = waiting.argmax()
        own = of_children(node)
        return waiting.at[node].set(False) | (own > -jnp.inf), jnp.maximum(sums, sums[node] + own)

    start = nodes == 0, jnp.where(nodes == 0, jnp.float32(0), -jnp.inf)
    return lax.while_loop(lambda carry: carry[0].any(), visit, start)[1]
