"""Measuring a method: its figures, replay, diagnosis and the audit."""
