"""Traces for JAX's profiler."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax

from jspec.common.console import say


@contextlib.contextmanager
def profiled(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Trace the block into `folder`. With None, do nothing."""
    if folder is None:
        yield
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # An event for every Python call would drown the device's.
    with jax.profiler.trace(folder, profiler_options=options):
        yield
    say(f"The profile is in {folder}. To see it: xprof {folder}")
