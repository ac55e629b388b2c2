"""Goes once its callers import from the new place."""

from jspec.report.contents import headline, labelled, stages  # noqa: F401
