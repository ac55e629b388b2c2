"""Prompts, metrics, replay, the audit and the report."""
