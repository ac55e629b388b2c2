"""The target's features for packed rows: computed when needed, or cached on disk."""

import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jspec.console import progress, say
from jspec.files import atomic, digest, readable_size, require_space
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.protocols import FINAL_TAP, Taps
from jspec.pytrees import take_rows
from jspec.training.packing import Rows
from jspec.training.unroll import UnrolledAttention


@partial(jax.jit, static_argnames="taps")
def compute_features(target: Model, rows: Rows, taps: Taps) -> Float[Array, "B T F"]:
    """The taps, and after them the last hidden state, which gives the labels."""
    return target.forward(rows.tokens, rows.positions, UnrolledAttention(rows, {}), (*taps, FINAL_TAP))[1]


def cache_size(target: Model, rows: Rows, taps: Taps) -> int:
    return rows.tokens.size * (len(taps) + 1) * target.hidden_size * 2


def cache_fits(folder: Path, size: int) -> bool:
    nearest_existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    return size < shutil.disk_usage(nearest_existing).free / 2


class FeatureCache:
    """One bfloat16 file per row, so that an interrupted fill goes on where it stopped."""

    def __init__(self, folder: Path, target: Model, rows: Rows, taps: Taps, needed: np.ndarray):
        key = [weights_digest((target, rows)), repr(target.layer_config), target.dtype.name, taps]
        self._folder = folder = folder / digest(key)
        folder.mkdir(parents=True, exist_ok=True)
        missing = [row for row in needed if not self._path(row).exists()]
        size = cache_size(target, take_rows(rows, missing), taps)
        say(f"Features: cached in {folder}, which takes {readable_size(size)} more.")
        require_space(folder, size, "The feature cache", "Set features to 'compute'.")
        with progress("Caching features", len(missing)) as update:
            for done, row in enumerate(missing, start=1):
                features = compute_features(target, take_rows(rows, [row]), taps)
                with atomic(self._path(row)) as temporary:
                    np.save(temporary, np.asarray(features[0]).astype(jnp.bfloat16).view(np.uint16))
                update(done)

    def _path(self, row: int) -> Path:
        return self._folder / f"{row}.npy"

    def read(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([np.load(self._path(row)) for row in rows]).view(jnp.bfloat16)
