"""Prompts, their files, and the corpus."""
