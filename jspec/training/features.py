"""The target's features for training: computed when needed, or cached on disk."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jspec.common.console import progress, say
from jspec.common.errors import require
from jspec.common.pytrees import take_rows
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.storage.files import Format, PathLike, readable_size, require_space, write_json
from jspec.storage.identity import Shelf, algorithms, digest, is_same
from jspec.storage.migrations.recordings import first_layer_text
from jspec.storage.tensor_files import read_sound, write_checked
from jspec.training.config import TrainConfig
from jspec.training.packing import Packing, Rows
from jspec.training.unroll import SpanAttention, UnrolledAttention
from pallas_kernels.back_ends import Kernel

FORMAT, HEADER_FILE = Format(1), "features.json"
OWN_FOLDER = "features"  # In a run's folder, unless the user names another.


@partial(jax.jit, static_argnames=("taps", "kernel"))
@jax.named_scope("features")
def compute_features(target: Model, rows: Rows, taps: Taps, kernel: Kernel = "xla") -> Float[Array, "B T F"]:
    """The taps, and after them the last hidden state, which gives the labels."""
    attend = UnrolledAttention(rows, SpanAttention(target.mesh, kernel), windows=target.windows)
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
        self._folder = _folder_for(Path(folder), target)

    def reserve(self, tokens: int) -> int:
        """The bytes that this many more tokens take. It is refused if they do not fit."""
        size = cache_size(self._target, tokens, self.taps)
        require_space(self._folder, size, "The feature cache", "Set features to 'compute', with no feature_folder.")
        return size

    def add(self, token_ids: np.ndarray, features: np.ndarray) -> None:
        """Nothing follows a sample's last token, so `features` need no row for it."""
        parts = np.split(features[: len(token_ids) - 1].astype(jnp.bfloat16), len(self.taps), axis=-1)
        write_checked(self._path(token_ids), self._open(token_ids) | dict(zip(map(str, self.taps), parts, strict=True)))

    def fill(self, packing: Packing, rows: np.ndarray) -> None:
        """Run the target on those of `rows` that hold a sample whose features are missing or damaged."""
        missing = [row for row in rows if not all(self._has(ids) for *_, ids in _samples_in(packing.rows([row])))]
        size = self.reserve(len(missing) * packing.length)
        say(f"Features: cached in {self._folder}, which takes {readable_size(size)} more.")
        with progress("Caching features", len(missing)) as update:
            for done, row in enumerate(missing, start=1):
                self._compute(packing.rows([row]))
                update(done)

    def _has(self, token_ids: np.ndarray) -> bool:
        return set(map(str, self.taps)) <= self._open(token_ids).keys()

    def _compute(self, row: Rows) -> None:
        features = np.asarray(compute_features(self._target, row, self.taps[:-1])[0])
        for _, start, ids in _samples_in(row):
            self.add(ids, features[start:])

    def read(self, rows: Rows) -> np.ndarray:
        features = np.zeros((*rows.tokens.shape, len(self.taps), self._target.hidden_size), jnp.bfloat16)
        for row, start, ids in _samples_in(rows):
            stored = self._open(ids)
            if not set(map(str, self.taps)) <= stored.keys():  # It is not there yet, or is damaged.
                self.reserve(rows.tokens.shape[1])
                self._compute(take_rows(rows, [row]))
                stored = self._open(ids)
            for column, tap in enumerate(self.taps):
                features[row, start : start + len(ids) - 1, column] = stored[str(tap)]
        return features.reshape(*rows.tokens.shape, -1)

    def _path(self, token_ids: np.ndarray) -> Path:
        return self._folder / f"{digest(token_ids.tolist())}.safetensors"

    def _open(self, token_ids: np.ndarray) -> dict[str, np.ndarray]:
        return read_sound(self._path(token_ids), len(token_ids) - 1)


def _folder_for(root: Path, target: Model) -> Path:
    """Each target has a folder of its own, with a header."""
    weights = weights_digest(target)
    identity = algorithms("features") | {
        "weights": weights,
        "config": target.architecture(),
        "dtype": target.dtype.name,
    }
    folder = Shelf(root).choose(HEADER_FILE, FORMAT, identity)
    unmarked = root / digest([weights, first_layer_text(target.architecture()), target.dtype.name])
    if not folder.exists() and unmarked.is_dir() and is_same({}, algorithms("features")):
        folder = unmarked  # The first release wrote no header.
    write_json(folder / HEADER_FILE, FORMAT.header(settings=identity))
    return folder


def delete_features(root: Path) -> None:
    """Delete the feature caches in `root`, and any folder that is then empty. Other files stay."""
    for header in root.glob(f"*/{HEADER_FILE}"):
        for path in header.parent.iterdir():
            if re.fullmatch(r"(\.\d+\.tmp\.)?[0-9a-f]{16}\.safetensors", path.name):
                path.unlink()
        header.unlink()
        with contextlib.suppress(OSError):
            header.parent.rmdir()
    with contextlib.suppress(OSError):
        root.rmdir()


def choose_cache(
    target: Model, taps: Taps, config: TrainConfig, out: Path, tokens: int, recur: bool
) -> FeatureCache | None:
    """The cache that a run asks for or would gain from. With None, every step runs the target."""
    folder, one_host = Path(config.feature_folder or out / OWN_FOLDER), jax.process_count() == 1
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
