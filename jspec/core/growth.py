"""What a growth rule is asked, and what it is shown."""

from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record
from jspec.core.tree import DEFAULT_DEPTH, DEFAULT_WIDTH, TreeShape


class Candidates(Record):
    """The C possible nodes of one level of a tree: the `width` likeliest children of each expanded node."""

    tokens: Int[Array, "B C"]
    """Each candidate's token id."""
    scores: Float[Array, "B C"]
    """The log of the drafter's probability of the whole path from the root. Minus infinity marks an empty place."""
    log_probs: Float[Array, "B C"]
    """The log of the drafter's probability of this token alone, given its parent."""
    ranks: Int[Array, "B C"]
    """Its place among its siblings. The likeliest has 0."""
    parent_priority: Float[Array, "B C"]
    """Its parent's priority, after any lowering. The root has 0."""
    depth: Int[Array, ""]
    """The level: 1 for the root's children. It is a traced value, so use `jnp.where` on it and not `if`."""


class Growth:
    """A rule for how a tree grows. Subclass it, and give it to `build_decoder` or `--growth`.

    A tree grows level by level. The rule gives each candidate a priority. The `width` candidates with the highest are
    expanded into the next level, and at the end the `nodes` highest of all levels are kept, root included.
    `Tree.scores` stay log-probabilities. A rule changes only which tokens are guessed, so it cannot change the target's
    text.
    """

    ignores_tokens: bool = False
    """Set this if priorities depend only on ranks and depths, and never favour a sibling over an elder one. They then
    also choose which sampled children are kept."""

    @property
    def is_by_score(self) -> bool:
        """Whether a candidate's priority is its score, as under `Beam`. `grow` then has less to compute."""
        return False

    def shape(self, depth: int | None, width: int | None, nodes: int | None) -> TreeShape:
        """The tree's bounds, from the `depth`, `width` and `nodes` that were asked for, or a `JspecError`. Set the
        result's `frontier` to expand more than `width` nodes on each level.
        """
        return TreeShape.checked(
            DEFAULT_DEPTH if depth is None else depth, DEFAULT_WIDTH if width is None else width, nodes
        )

    def priority(self, candidates: Candidates, shape: TreeShape) -> Float[Array, "B C"]:
        """Rank one level's candidates. It runs under `jit`.

        Below the first level, a priority above the parent's is lowered to that, so no node is kept without its
        parent. Under a verifier that samples children, priorities choose only what is expanded, since dropping a
        sampled child would bias the text.

        Args:
            candidates: The level's candidates.
            shape: The tree's bounds.

        Returns:
            [B, C]. Higher is better, and minus infinity rules a candidate out.
        """
        raise NotImplementedError
