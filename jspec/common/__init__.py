"""Errors, notices and small helpers that every layer uses."""
