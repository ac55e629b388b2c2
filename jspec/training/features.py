"""The target's features for training: computed when needed, or cached on disk."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jspec.console import progress, say
from jspec.errors import require
from jspec.files import PathLike, digest, readable_size, require_space
from jspec.models.model import Model
from jspec.models.weights import Stored, open_safetensors, weights_digest, write_tensors
from jspec.protocols import FINAL_TAP, Taps
from jspec.pytrees import take_rows
from jspec.training.config import TrainConfig
from jspec.training.packing import Rows
from jspec.training.unroll import UnrolledAttention, span_attention_on
from pallas_kernels.back_ends import Kernel


@partial(jax.jit, static_argnames=("taps", "kernel"))
@jax.named_scope("features")
def compute_features(target: Model, rows: Rows, taps: Taps, kernel: Kernel = "xla") -> Float[Array, "B T F"]:
    """The taps, and after them the last hidden state, which gives the labels."""
    attend = UnrolledAttention(rows, span_attention_on(target.mesh, kernel))
    return target.forward(rows.tokens, rows.positions, attend, (*taps, FINAL_TAP))[1]


def cache_size(target: Model, tokens: int, taps: Taps) -> int:
    return tokens * len({*taps, FINAL_TAP}) * target.hidden_size * 2


def cache_pays(folder: Path, size: int) -> bool:
    """On a CPU, if the cache is there already or takes less than half of the free space."""
    nearest_existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    return jax.default_backend() == "cpu" and (folder.exists() or size < shutil.disk_usage(nearest_existing).free / 2)


class FeatureCache:
    """A file for each sample, named by its tokens, with a bfloat16 tensor for each tap.

    Runs can therefore share it whatever their packing and taps, and a corpus can fill it as it is written.
    """

    def __init__(self, folder: PathLike, target: Model, taps: Taps):
        self.taps = (*taps, FINAL_TAP)
        self._target = target
        self._folder = Path(folder) / digest([weights_digest(target), repr(target.layer_config), target.dtype.name])

    def reserve(self, tokens: int) -> int:
        """The bytes that this many more tokens take. It is refused if they do not fit."""
        size = cache_size(self._target, tokens, self.taps)
        self._folder.mkdir(parents=True, exist_ok=True)
        require_space(self._folder, size, "The feature cache", "Set features to 'compute', with no feature_folder.")
        return size

    def add(self, token_ids: np.ndarray, features: np.ndarray) -> None:
        """Nothing follows a sample's last token, so `features` need no row for it."""
        parts = np.split(features[: len(token_ids) - 1].astype(jnp.bfloat16), len(self.taps), axis=-1)
        known = {name: tensor.read() for name, tensor in self._open(token_ids).items()}
        write_tensors(self._path(token_ids), known | dict(zip(map(str, self.taps), parts, strict=True)))

    def fill(self, rows: Rows, quiet: bool = False) -> None:
        """Run the target on the rows that hold a sample with features missing."""
        wanted = set(map(str, self.taps))
        missing = sorted({row for row, _, ids in _samples_in(rows) if not wanted <= self._open(ids).keys()})
        size = self.reserve(len(missing) * rows.tokens.shape[1])
        if not quiet:
            say(f"Features: cached in {self._folder}, which takes {readable_size(size)} more.")
        with progress("Caching features", len(missing)) as update:
            for done, index in enumerate(missing, start=1):
                row = take_rows(rows, [index])
                features = np.asarray(compute_features(self._target, row, self.taps[:-1])[0])
                for _, start, ids in _samples_in(row):
                    self.add(ids, features[start:])
                update(done)

    def read(self, rows: Rows) -> np.ndarray:
        features = np.zeros((*rows.tokens.shape, len(self.taps), self._target.hidden_size), jnp.bfloat16)
        for row, start, ids in _samples_in(rows):
            stored = self._open(ids)
            for column, tap in enumerate(self.taps):
                features[row, start : start + len(ids) - 1, column] = stored[str(tap)].read()
        return features.reshape(*rows.tokens.shape, -1)

    def _path(self, token_ids: np.ndarray) -> Path:
        return self._folder / f"{digest(token_ids.tolist())}.safetensors"

    def _open(self, token_ids: np.ndarray) -> dict[str, Stored]:
        path = self._path(token_ids)
        return open_safetensors(path) if path.exists() else {}


def choose_cache(
    target: Model, taps: Taps, config: TrainConfig, out: Path, tokens: int, recur: bool
) -> FeatureCache | None:
    """The cache that a run asks for or would gain from. With None, every step runs the target."""
    folder, one_host = Path(config.feature_folder or out / "features"), jax.process_count() == 1
    require(config.features != "cache" or one_host, "On several hosts, features must be 'compute'.")
    pays = one_host and (recur or config.feature_folder) and cache_pays(folder, cache_size(target, tokens, taps))
    if config.features == "cache" or (config.features == "auto" and pays):
        return FeatureCache(folder, target, taps)
    say("Features: computed by the target in every step.")
    return None


def _samples_in(rows: Rows) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each sample's row, its start there, and its tokens."""
    for row, owners in enumerate(np.asarray(rows.samples)):
        for number in range(owners.max() + 1):
            places = np.flatnonzero(owners == number)
            yield row, places[0], np.asarray(rows.tokens[row, places])
