"""Features on disk, for recordings and for training."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from jspec.core.protocols import Taps
from jspec.hidden_states.source import Source, TokenIds
from jspec.storage.files import Format, PathLike, atomic, require_space, write_json
from jspec.storage.identity import ResultStore, digest
from jspec.storage.migrations.recordings import unmarked_feature_cache

FORMAT, HEADER_FILE = Format(1), "features.json"
_FILE_NAME = re.compile(r"(\.\d+\.tmp\.)?[0-9a-f]{16}\.safetensors")  # Whole, or left half written by a crash.


class FeatureStore:
    """A `Source` that keeps what another gives: a file for each sample, named by its tokens, with a tensor for each
    tap. Runs can therefore share it whatever their packing and taps.
    """

    def __init__(self, folder: Path, source: Source, dtype: DTypeLike):
        self.folder, self.source, self.target, self._dtype = folder, source, source.target, jnp.dtype(dtype)

    def identity(self) -> dict[str, Any]:
        return self.source.identity()

    def read(self, samples: Sequence[TokenIds], taps: Taps) -> Iterator[np.ndarray]:
        """Features that are missing or damaged are made first."""
        for ids in samples:
            stored = self.get(ids, taps)
            yield next(self.add([ids], taps)) if stored is None else stored

    def get(self, ids: TokenIds, taps: Taps) -> np.ndarray | None:
        stored = self._open(ids)
        return np.hstack([stored[str(tap)] for tap in taps]) if {*map(str, taps)} <= stored.keys() else None

    def missing(self, samples: Sequence[TokenIds], taps: Taps) -> list[TokenIds]:
        return [ids for ids in samples if self.get(ids, taps) is None]

    def add(self, samples: Sequence[TokenIds], taps: Taps) -> Iterator[np.ndarray]:
        """Yield each sample's features from the source, once they are stored."""
        self.reserve(sum(map(len, samples)), taps)  # Before the work, where `put` would refuse only midway.
        for ids, features in zip(samples, self.source.read(samples, taps), strict=True):
            yield self.put(ids, taps, features)

    def put(self, ids: TokenIds, taps: Taps, features: np.ndarray) -> np.ndarray:
        """Store what the source would give, and return it as it is stored."""
        self.reserve(len(ids), taps)
        parts = np.split(features := features.astype(self._dtype), len(taps), axis=-1)
        tensors = self._open(ids) | dict(zip(map(str, taps), map(np.ascontiguousarray, parts), strict=True))
        checks = {f"crc32 {name}": _crc(tensor) for name, tensor in tensors.items()}
        with atomic(self._path(ids)) as temporary:
            temporary.write_bytes(safetensors.numpy.save(tensors, metadata=checks))
        return features

    def fill(self, samples: Sequence[TokenIds], taps: Taps) -> None:
        for _ in self.add(self.missing(samples, taps), taps):
            pass

    def reserve(self, tokens: int, taps: Taps) -> int:
        """The bytes that this many more tokens take. It is refused if they do not fit."""
        size = tokens * len({*taps}) * self.target.hidden_size * self._dtype.itemsize
        self.folder.mkdir(exist_ok=True)
        require_space(
            self.folder, size, "The feature cache", "Choose another folder, or in training set features to 'compute'."
        )
        return size

    def _path(self, ids: TokenIds) -> Path:
        return self.folder / f"{digest(np.asarray(ids).tolist())}.safetensors"

    def _open(self, ids: TokenIds) -> dict[str, np.ndarray]:
        return read_sound(self._path(ids), len(ids) - 1)


def read_sound(path: Path, rows: int) -> dict[str, np.ndarray]:
    """The tensors that are whole and have this many rows. A file with no checksums is taken on trust."""
    try:
        with safetensors.safe_open(path, "np") as file:
            checks, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, FileNotFoundError):
        return {}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if len(tensor) == rows and checks.get(f"crc32 {name}") in (None, _crc(tensor))
    }


def _crc(tensor: np.ndarray) -> str:
    return str(zlib.crc32(tensor.tobytes()))


def feature_cache(root: PathLike, source: Source) -> FeatureStore:
    """The store for training, in bfloat16. In `root`, each target and source has a folder of its own."""
    identity = {"source": None} | source.identity()  # Without the key, jspec's own pass would match any other's.
    folder = ResultStore(Path(root)).choose(HEADER_FILE, FORMAT, identity)
    if not folder.exists() and identity["source"] is None:
        folder = unmarked_feature_cache(Path(root), identity) or folder
    write_json(folder / HEADER_FILE, FORMAT.header(settings=identity))
    return FeatureStore(folder, source, jnp.bfloat16)


def delete_features(root: Path) -> None:
    """Delete the feature caches in `root`, and any folder that is then empty. Other files stay."""
    for header in root.glob(f"*/{HEADER_FILE}"):
        delete_store(header.parent, header)
    with contextlib.suppress(OSError):
        root.rmdir()


def delete_store(folder: Path, *others: Path) -> None:
    """Delete its features, then the `others`, then the folder unless it holds files of the user's."""
    for path in (*(path for path in folder.glob("*") if _FILE_NAME.fullmatch(path.name)), *others):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
