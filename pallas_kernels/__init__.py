"""The operations that a speculative round adds to a transformer, each with an XLA reference. See docs/kernels.md."""
