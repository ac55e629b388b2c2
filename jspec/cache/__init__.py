"""The cache of a model's layers, and a pass over it."""
