"""Decoder layers, targets and draft heads, and their checkpoints."""
