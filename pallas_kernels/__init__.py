"""The two operations a speculative round adds to a transformer, each with an XLA reference."""
