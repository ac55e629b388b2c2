"""Tensors that jspec can make again: the features in a recording or a feature cache."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jspec.storage.files import atomic


def write_checked(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    checks = {f"crc32 {name}": str(zlib.crc32(array.tobytes())) for name, array in arrays.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata=checks))


def read_sound(path: Path, rows: int) -> dict[str, np.ndarray]:
    """The tensors that are whole and have this many rows. A missing or damaged file has none."""
    try:
        with safetensors.safe_open(path, "np") as file:
            checks, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, FileNotFoundError):
        return {}
    return {
        name: tensor
        for name, tensor in tensors.items()
        # The first release wrote no checks.
        if len(tensor) == rows and checks.get(f"crc32 {name}") in (None, str(zlib.crc32(tensor.tobytes())))
    }
