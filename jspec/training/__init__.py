"""Corpora, losses, the training loop and its checkpoints."""
