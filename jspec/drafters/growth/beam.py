"""EAGLE-2's dynamic tree."""

from jaxtyping import Array, Float

from jspec.core.growth import Candidates, Growth
from jspec.core.tree import TreeShape


class Beam(Growth):
    """The default rule: expand and keep the likeliest paths (EAGLE-2; Li et al., 2024, arXiv:2406.16858)."""

    @property
    def is_by_score(self) -> bool:
        return type(self).priority is Beam.priority  # A subclass may rank otherwise.

    def priority(self, candidates: Candidates, shape: TreeShape) -> Float[Array, "B C"]:
        return candidates.scores
