"""Goes once its callers import from the new place."""

from jspec.report.diagnosis import Diagnosis  # noqa: F401
