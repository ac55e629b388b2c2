import contextlib

import jax


@contextlib.contextmanager
def optimising(wanted=True):
    """Optimise what is compiled in this block. Tests do not by default, since most compile longer than they run."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not wanted)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
