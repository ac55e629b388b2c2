"""Draft heads, and their files."""
