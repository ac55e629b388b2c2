"""Goes once its callers import from the new place."""

from jspec.evaluation.diagnose import diagnosed  # noqa: F401
