"""Moved to jspec.corpus."""
