"""Moved to options.py."""

from jspec.common.options import changed, flat_fields, from_flat, group, to_flat

__all__ = ["changed", "flat_fields", "from_flat", "group", "to_flat"]
