"""Caches: one kind for each kind of layer."""
