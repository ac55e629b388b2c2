"""How a tree grows from a drafter's choices: the interface, the loop over levels, and one file for each rule."""

from collections.abc import Callable
from typing import Any

from jspec.drafters.growth.beam import Beam

GROWTH_RULES: dict[str, Callable[..., Any]] = {"beam": Beam}
