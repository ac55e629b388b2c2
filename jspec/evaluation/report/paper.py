"""Goes once its callers import from the new place."""

from jspec.report.paper import PaperTable, paper_table  # noqa: F401
