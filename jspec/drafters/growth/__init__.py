"""How a tree grows from a drafter's choices. `levels.py` does the work, and each rule is a file."""

from jspec.drafters.growth.beam import Beam
from jspec.drafters.growth.best_first import BestFirst
from jspec.drafters.growth.fixed import FixedShape

GROWTH_RULES = {"beam": Beam, "best_first": BestFirst, "fixed": FixedShape}

__all__ = ["GROWTH_RULES", "Beam"]
