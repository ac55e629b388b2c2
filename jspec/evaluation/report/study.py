"""Goes once its callers import from the new place."""

from jspec.report.study import Study  # noqa: F401
