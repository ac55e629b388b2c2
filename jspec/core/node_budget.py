"""Share a round's nodes among the rows of a batch, by each node's chance of acceptance.

Servers do this for chains (DSpark, arXiv:2607.05147). A node's chance is never above its parent's, so the best nodes of
all trees together leave each row a subtree. Which guesses are verified then depends on a row's neighbours. Only under
`match` does that leave its text alone.
"""

import jax.numpy as jnp
from jax.sharding import Mesh

from jspec.common.errors import require
from jspec.core.packing import group_by_shard
from jspec.core.sequences import Sequences
from jspec.core.tree import Tree


def check_room_for_roots(budget: int | None, rows: int) -> None:
    require(
        budget is None or rows <= budget,
        f"Each row needs a node for its root, but {rows} share {budget}. Raise node_budget, or lower batch_size.",
    )


def share_nodes(tree: Tree, sequences: Sequences, budget: int, mesh: Mesh | None) -> Tree:
    """The trees, with at most `budget` valid nodes on each data shard. Each live row keeps its root."""
    check_room_for_roots(budget, group_by_shard(sequences.length, mesh).shape[1])
    above, depths = tree.ancestors(), tree.depths()
    # The target adds a token of its own to every path, so guessing a reply's last token gains nothing.
    is_last = (tree.tokens[..., None] == sequences.end_tokens[:, None]).any(axis=-1) & (depths > 0)
    is_last |= depths >= (sequences.limit - sequences.length)[:, None]
    useful = tree.valid & ~(above & is_last[:, None]).any(axis=-1)
    # Whatever scores a drafter gives, a child ranks after its parent: it is no likelier, and ties go to the shallower.
    scores = jnp.where(depths == 0, jnp.inf, jnp.nan_to_num(tree.scores, nan=-jnp.inf, neginf=-jnp.inf))
    chances = jnp.where(above, scores[:, None], jnp.inf).min(axis=-1)
    order = jnp.lexsort([group_by_shard(key, mesh) for key in (depths, -chances, ~useful)])
    is_chosen = jnp.put_along_axis(jnp.zeros(order.shape, bool), order[:, :budget], True, axis=1, inplace=False)
    return tree.replace(valid=useful & is_chosen.reshape(useful.shape))
