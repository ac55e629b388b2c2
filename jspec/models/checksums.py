"""The checksums of a checkpoint's layers, from which its hash is known without loading them."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jspec.common.console import say
from jspec.common.errors import JspecError
from jspec.models.layers import Wide
from jspec.models.model import Model
from jspec.models.reading import is_in_a_layer, stored_tensors
from jspec.models.weights import dtype_of, named_variables, weight_files
from jspec.storage.files import read_json, write_json
from jspec.storage.fingerprints import checksum
from jspec.storage.identity import disk_cached

Checksums = dict[str, tuple[Sequence[int], int]]  # Each tensor's shape and checksum, by name.


def layer_checksums(model: Model, known: Checksums | None = None) -> Checksums:
    """Those of the layers in the model's files, never of those in memory. They are computed once, unless `known`."""

    def compute() -> Checksums:
        say(f"Hashing the weights of {model.origin.name}, which is done once.")
        wide = named_variables(model, Wide)
        return {
            name: (tensor.shape, int(checksum(tensor.read().astype(dtype_of(wide.get(name), model.dtype)))))
            for name, tensor in stored_tensors(model, is_in_a_layer).items()
        }

    return disk_cached("layer-checksums", _inputs(model), lambda: known or compute())


def write_checksums(model: Model, path: Path) -> None:
    """A Hub commit's files never change, so another machine can read these in place of downloading the layers."""
    if model.origin.revision:
        write_json(path, {"source": _inputs(model), "layers": layer_checksums(model)})


def read_checksums(model: Model, paths: Iterable[Path]) -> None:
    """Keep the checksums in the first of `paths` that was written for this commit."""
    for path in paths if model.origin.revision else ():
        with contextlib.suppress(JspecError):  # A damaged file costs only the download.
            if (stored := read_json(path)).get("source") == _inputs(model):
                layer_checksums(model, known=stored["layers"])
                return


def _inputs(model: Model) -> dict[str, Any]:
    """All that the checksums depend on: which files, and how they are read."""
    architecture = model.architecture()
    reader = {key: architecture.get(key) for key in ("family", "own_parts")}
    return {"files": model.origin.revision or _stamps(model.origin.folder), "dtype": model.dtype.name} | reader


def _stamps(folder: Path) -> list[tuple[Path, int, int, int]]:
    paths = [(folder / name).resolve() for name in ("config.json", *weight_files(folder))]
    return [
        (path, (found := path.stat()).st_size, found.st_mtime_ns, found.st_ctime_ns) for path in paths if path.exists()
    ]
