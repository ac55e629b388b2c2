"""The draft tree: its size is static and its shape is data.

Axis names, used throughout jspec:

    B  rows of a batch       T  tokens in one pass      S  cache slots     V  vocabulary
    N  tree nodes            W  frontier nodes          P  path steps      C  choices of a child
    H  hidden size           F  tapped features         D  head size       Hq, Hkv  attention heads
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.common.errors import require
from jspec.common.pytrees import Record
from pallas_kernels.common import round_up

MAX_NODES = 512
USUAL_SCRATCH = 128  # Spare slots of a cache. All trees that fit in them share one state and its programs.
DEFAULT_DEPTH, DEFAULT_WIDTH, DEFAULT_NODES = 4, 4, 16


@dataclass(frozen=True)
class TreeShape:
    """The bounds of a tree. They are fixed when a round is compiled, while the tree's own shape changes every round."""

    depth: int
    """The most levels below the root."""
    width: int
    """The most children of a node. 1 is a chain."""
    nodes: int
    """The tree's size, root included."""
    sampled: bool = False
    """Whether the verifier wants children that are drawn at random, and not the likeliest."""
    coupled: bool = False
    """Whether choices are ranked with the noise that the target will sample with."""
    frontier: int | None = None
    """The nodes expanded on each level, if the growth rule sets that. Otherwise it is `width` too."""

    @classmethod
    def checked(
        cls, depth: int, width: int, nodes: int | None = None, sampled: bool = False, most: int | None = None
    ) -> "TreeShape":
        """A shape from `depth`, `width`, `nodes` and `sampled`, or a `JspecError`. `nodes` defaults to 16, or all
        that fit. That is `most`, and by default what a beam of `width` can fill.
        """
        require(depth >= 1, f"depth must be at least 1, not {depth}. For plain decoding use the drafter 'none'.")
        require(width >= 1, f"width must be at least 1, not {width}.")
        require(width < MAX_NODES, f"width must be below {MAX_NODES}, the most nodes in a tree, not {width}.")
        most = most or 1 + width + (depth - 1) * width**2
        nodes = min(most, DEFAULT_NODES) if nodes is None else nodes
        require(2 <= nodes <= MAX_NODES, f"nodes must be from 2 to {MAX_NODES}, not {nodes}.")
        require(
            nodes <= most,
            f"depth {depth} and width {width} can fill at most {most} nodes, not {nodes}. "
            "Lower nodes, or raise depth or width.",
        )
        return cls(depth, width, nodes, sampled)

    @property
    def levels(self) -> int:
        """The depth that a tree of this many nodes can really reach."""
        return min(self.depth, self.nodes - 1)

    @property
    def most_children(self) -> int:
        """The most children of a node."""
        return self.width

    def for_drafters(self) -> "DraftShape":
        """The shape that a drafter is given."""
        frontier = self.frontier or self.width
        return DraftShape(self.depth, frontier, self.nodes, self.sampled, self.coupled, children=self.most_children)

    @property
    def scratch(self) -> int:
        """The spare slots that a cache needs: for the tree, and for the root and every frontier of a drafter."""
        return round_up(max(self.nodes, 1 + self.levels * (self.frontier or self.width)), USUAL_SCRATCH)


@dataclass(frozen=True)
class DraftShape(TreeShape):
    """A tree's bounds as `propose` and `priority` are given them."""

    width: int
    """W, the nodes expanded on each level, which is what a drafter sizes its arrays by."""
    children: int = field(kw_only=True)
    """The most children of a node, which is at most `width`."""

    @property
    def most_children(self) -> int:
        """The most children of a node."""
        return self.children


PLAIN = TreeShape(depth=0, width=1, nodes=1)


class Tree(Record):
    """A tree of N guessed tokens, with a leading batch axis B or without one.

    Node 0 is the root: the newest token, which the target has not run yet. Parents come before their children, and
    sampled siblings are in the order in which they were drawn.
    """

    tokens: Int[Array, "*B N"]
    """Each node's token id."""
    parents: Int[Array, "*B N"]
    """Each node's parent. The root has -1."""
    valid: Bool[Array, "*B N"]
    """Whether the node is in use."""
    scores: Float[Array, "*B N"]
    """The log of the drafter's estimate that the node is accepted."""
    draft_probs: Float[Array, "*B N V"] | None = None
    """For a sampled tree, the distribution that each node's children were drawn from."""

    @classmethod
    def chain(cls, tokens: Int[Array, "*B N"], valid: Bool[Array, "*B N"] | bool = True) -> "Tree":
        """One path of `tokens` [..., N], the root first. It ends at the first node that is not `valid` [..., N]."""
        parents = jnp.broadcast_to(jnp.arange(tokens.shape[-1]) - 1, tokens.shape)
        reachable = jnp.cumsum(~(jnp.asarray(valid) | (parents < 0)), axis=-1) == 0
        return cls(tokens, parents, reachable, jnp.where(reachable, 0.0, -jnp.inf).astype(jnp.float32))

    @property
    def size(self) -> int:
        """N, the number of nodes."""
        return self.tokens.shape[-1]

    def ancestors(self) -> Bool[Array, "*B N N"]:
        """[..., N, N]: entry (i, j) is true if j is i or lies above it. This is the attention mask."""
        nodes = jnp.arange(self.size)
        above = jnp.maximum(self.parents, 0)
        mask = (nodes[:, None] == nodes) | (above[..., None] == nodes)
        for _ in range((self.size - 1).bit_length()):  # Each pass doubles the reach.
            mask |= jnp.take_along_axis(mask, above[..., None], axis=-2)
            above = jnp.take_along_axis(above, above, axis=-1)
        return mask

    def depths(self) -> Int[Array, "*B N"]:
        """[..., N], each node's depth. The root's is 0."""
        return self.ancestors().sum(axis=-1) - 1

    def children(self, node: Int[Array, "*B"]) -> Bool[Array, "*B N"]:
        """[..., N], true at the valid children of `node` [...]."""
        return self.valid & (self.parents == jnp.asarray(node)[..., None])

    def path_to(self, node: Int[Array, "*B"], steps: int) -> Int[Array, "*B P"]:
        """[..., steps], the nodes from the root down to `node` [...], padded with the root to `steps` entries."""
        on_path = jnp.take_along_axis(self.ancestors(), node[..., None, None], axis=-2)
        at_step = self.depths()[..., None, :] == jnp.arange(steps)[:, None]
        return jnp.argmax(on_path & at_step, axis=-1)

    def repaired(self, root: Int[Array, "*B"], vocab_size: int, depth: int) -> "Tree":
        """The tree with this `root` [...], less any node that is misplaced, outside `vocab_size` or below `depth`.
        So a faulty drafter can only lower acceptance.
        """
        nodes = jnp.arange(self.size)
        placed = (self.parents >= 0) & (self.parents < nodes)
        tree = self.replace(parents=jnp.where(placed, self.parents, 0).at[..., 0].set(-1))
        sound = (self.valid & placed & (self.tokens >= 0) & (self.tokens < vocab_size)) | (nodes == 0)
        valid = (sound[..., None, :] | ~tree.ancestors()).all(axis=-1) & (tree.depths() <= depth)
        return tree.replace(
            tokens=jnp.where(valid, self.tokens, 0).at[..., 0].set(root),
            parents=jnp.where(valid, tree.parents, 0),
            valid=valid,
        )
