"""Goes once its callers import from the new place."""

from jspec.report.drawing import plot  # noqa: F401
