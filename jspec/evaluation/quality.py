"""Goes once evaluate.py imports from measures.py."""

from jspec.evaluation.measures import with_likelihood, with_scores  # noqa: F401
from jspec.evaluation.measures import with_plain_twin as beside_plain  # noqa: F401
