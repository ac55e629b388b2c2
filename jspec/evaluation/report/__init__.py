"""Goes once its callers import from the new place."""

from jspec.report import write_report  # noqa: F401
