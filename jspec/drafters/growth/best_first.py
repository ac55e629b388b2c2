"""The likeliest paths of all."""

from dataclasses import replace

from jspec.core.tree import DEFAULT_DEPTH, DEFAULT_WIDTH, MAX_NODES, TreeShape
from jspec.drafters.growth.beam import Beam


class BestFirst(Beam):
    """Keep the `nodes` - 1 likeliest paths, as a search with a heap would (DDTree; arXiv:2604.12989).

    `width` limits only a node's children. Every node that could be kept is expanded, so a drafter that runs a network
    for each level does more work than under `Beam`. A block head does not.
    """

    def shape(self, depth: int | None, width: int | None, nodes: int | None) -> TreeShape:
        depth, width = DEFAULT_DEPTH if depth is None else depth, DEFAULT_WIDTH if width is None else width
        levels = range(min(depth, MAX_NODES) + 1)
        shape = TreeShape.checked(depth, width, nodes, most=sum(min(width, MAX_NODES) ** level for level in levels))
        return replace(shape, frontier=max(width, min(shape.nodes - 2, width ** (shape.levels - 1))))
