"""Some checkpoints store each expert's matrices apart. In memory, a layer's experts are stacked."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.models.weights import Stored

ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")
_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def stacked(tensors: Mapping[str, Stored], source: Any) -> dict[str, Stored]:
    found, counts = dict(tensors), defaultdict[str, int](int)
    for match in filter(None, map(ONE_EXPERT.fullmatch, tensors)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    for prefix, count in counts.items():
        for whole, parts in _PARTS.items():
            names = [f"{prefix}{expert}.{part}_proj.weight" for expert in range(count) for part in parts]
            for name in names:
                require(name in found, f"{source} lacks the tensor {name}.")
                shape = found[names[0]].shape
                require(found[name].shape == shape, f"{name} in {source} has shape {found[name].shape}, not {shape}.")
            shape = count, len(parts) * shape[0], *shape[1:]
            found[prefix + whole] = Stored(shape, partial(_stack, [found.pop(name) for name in names], shape))
    return found


def _stack(parts: list[Stored], shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([part.read() for part in parts]).reshape(shape)


def apart(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The opposite of `stacked`."""
    found = dict(tensors)
    for name in tensors:
        prefix, _, whole = name.rpartition(".")
        if prefix.endswith(".experts") and whole in _PARTS:
            for expert, matrix in enumerate(found.pop(name)):
                for part, rows in zip(_PARTS[whole], np.split(matrix, len(_PARTS[whole])), strict=True):
                    found[f"{prefix}.{expert}.{part}_proj.weight"] = rows
    return found
