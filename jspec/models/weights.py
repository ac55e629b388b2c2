"""Tensors by name: reading them from disk, putting them in a module, and hashing them."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

from jspec.common.errors import JspecError, require
from jspec.common.half_width import HalfWidth, halved, room_for_halves
from jspec.models.parts import FusedMLP, Wide
from jspec.storage.files import atomic, read_json
from jspec.storage.fingerprints import checksum
from jspec.storage.identity import digest

WEIGHTS_FILE, TORCH_FILE = "model.safetensors", "pytorch_model.bin"
# Variables that stack several of a checkpoint's tensors along a new first axis, by the ends of their names.
FUSED = {"gate_up_weight": ("gate_proj.weight", "up_proj.weight"), "gate_up_bias": ("gate_proj.bias", "up_proj.bias")}
_READERS = 2  # Tensors that are read at once.
_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu}


@dataclass(frozen=True)
class Stored:
    """A tensor that is read only when wanted, so that a model is never on the host twice."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype: str = ""  # As safetensors names it, if it is read as it is stored.

    def changed(self, change: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] | None = None) -> "Stored":
        return Stored(self.shape if shape is None else shape, lambda: change(self.read()))


def weight_files(folder: Path, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
    """The names of a checkpoint's files, chosen as transformers chooses: an index beside a single file is stale."""
    for single in (WEIGHTS_FILE, TORCH_FILE):
        index = folder / f"{single}.index.json"
        if (folder / single).is_file():
            return [single]
        if index.is_file():
            return sorted({file for name, file in read_json(index).get("weight_map", {}).items() if wanted(name)})
    return []


def open_tensors(folder: Path, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, Stored]:
    """The `wanted` tensors of a checkpoint, sharded or not."""
    files, tensors = weight_files(folder, wanted), {}
    require(files or weight_files(folder), f"{folder} has neither {WEIGHTS_FILE} nor {TORCH_FILE}.")
    for name in files:
        require(Path(name).name == name and (folder / name).is_file(), f"{folder} has no {name}.")
        tensors.update((open_torch_file if name.endswith(".bin") else open_safetensors)(folder / name))
    return {name: tensor for name, tensor in tensors.items() if wanted(name)}


def open_safetensors(path: Path) -> dict[str, Stored]:
    def read(name: str) -> np.ndarray:
        # Opened anew each time, so that pages already read leave this process's memory.
        with safetensors.safe_open(path, "np") as file:
            return _read_float8(path, name) if file.get_slice(name).get_dtype() in _FLOAT8 else file.get_tensor(name)

    try:
        with safetensors.safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: Stored(tuple(tensor.get_shape()), partial(read, name), tensor.get_dtype())
                for name, tensor in slices.items()
            }
    except safetensors.SafetensorError as error:
        raise JspecError(f"{path} is truncated or damaged ({error}). Download or write it again.") from None


def _read_float8(path: Path, name: str) -> np.ndarray:
    """safetensors gives NumPy no 8-bit floats, so the bytes are read from where its header says that they lie."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        return (
            np.fromfile(file, np.uint8, end - start, offset=start).view(_FLOAT8[entry["dtype"]]).reshape(entry["shape"])
        )


def open_torch_file(path: Path) -> dict[str, Stored]:
    """The tensors of a PyTorch pickle, by weights-only loading, which runs none of its code."""
    try:
        import torch
    except ImportError:
        raise JspecError(f"Reading {path} needs PyTorch. Install jspec's `torch` extra.") from None
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise JspecError(
            f"{path} is damaged, or holds more than tensors. jspec runs no code from a checkpoint."
        ) from None
    require(
        isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values())), f"{path} is not a plain state dict."
    )

    def read(tensor: Any) -> np.ndarray:
        return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()

    return {name: Stored(tuple(tensor.shape), partial(read, tensor)) for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata={"format": "pt"}))


def named_variables(module: nnx.Module, kind: Any = nnx.Variable) -> dict[str, nnx.Variable]:
    """The module's own variables by dotted path. Setting one changes the module."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(module) if isinstance(node, kind)}


def stored_names(name: str) -> list[str]:
    """The checkpoint's tensors that the variable `name` is made of."""
    last = name.rpartition(".")[2]
    return [name.removesuffix(last) + part for part in FUSED.get(last, (last,))]


def stored_shapes(variables: Mapping[str, nnx.Variable]) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint holds for `variables`, in the order in which `weights_digest` hashes them."""
    shapes = {
        part: variable.shape if part == name else variable.shape[1:]
        for name, variable in variables.items()
        for part in stored_names(name)
    }
    return dict(sorted(shapes.items(), key=lambda item: [_by_number(step) for step in item[0].split(".")]))


def _by_number(step: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return step.zfill(9) if step.isdigit() else step


def check_shapes(variables: Mapping[str, nnx.Variable], shapes: Mapping[str, tuple[int, ...]], source: Any) -> None:
    wanted, problems = stored_shapes(variables), []  # Both lists together show a tensor that has another name.
    for problem, names in (("lacks", wanted.keys() - shapes), ("has unknown", shapes.keys() - wanted)):
        listed = ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        if names:
            problems.append(f"{problem} tensors: {listed}")
    require(not problems, f"{source} {'. It '.join(problems)}. Check that config.json belongs to these weights.")
    for name, shape in wanted.items():
        require(
            shapes[name] == shape, f"{name} in {source} has shape {shapes[name]}, but its config calls for {shape}."
        )


def dtype_of(variable: Any, model_dtype: DTypeLike) -> DTypeLike:
    return jnp.float32 if isinstance(variable, Wide) else model_dtype


def fill(
    variables: Mapping[str, nnx.Variable],
    tensors: Mapping[str, Stored],
    dtype: DTypeLike,
    source: Any,
    to_device: Callable[[str, np.ndarray], jax.Array] = lambda _, array: jax.device_put(array),
    half_width: bool = False,
) -> None:
    """Set every variable from the tensors that `stored_names` gives. Nothing may be missing, spare or misshapen.

    With `half_width`, a matrix that fits bfloat16 is stored so.
    """
    check_shapes(variables, {name: tensor.shape for name, tensor in tensors.items()}, source)

    halves = {name: one.shape for name, one in variables.items() if half_width and isinstance(one, HalfWidth)}
    room = room_for_halves(halves)

    def load(name: str) -> jax.Array:
        parts = [tensors[part].read() for part in stored_names(name)]
        array = parts[0] if name in tensors else np.stack(parts)
        if name in room and (bits := halved(array)) is not None:
            array = room[name]
            array[...] = bits
        else:
            array = array.astype(dtype_of(variables[name], dtype), copy=False)
        return to_device(name, array).block_until_ready()  # Waiting keeps the host from reading ahead of the copies.

    with ThreadPoolExecutor(_READERS) as pool:
        for variable, array in zip(variables.values(), pool.map(load, variables), strict=True):
            variable.set_value(array)


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """A copy of a module with its floating-point arrays in `dtype`."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, Wide):
            return leaf.copy()
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Wide))


def weights_digest(tree: Any) -> str:
    """A hash of every value in a pytree. It tells runs apart; it is no signature."""
    return digest([(array.shape, int(checksum(array))) for array in _as_saved(tree)])


def _as_saved(tree: Any) -> Iterator[Any]:
    """The arrays as a checkpoint holds them, however they are fused in memory."""
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, FusedMLP | HalfWidth)):
        if isinstance(leaf, FusedMLP):
            yield from _as_saved(leaf.separated())
        elif isinstance(leaf, HalfWidth):
            yield leaf[...]
        elif hasattr(leaf, "shape"):
            yield leaf
