"""Goes once its callers import from the new place."""

from jspec.evaluation.costs import RoundCosts  # noqa: F401
