"""A target's weights, from its files into the model, or only as far as their hash."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from jspec.common.console import say, warn
from jspec.common.errors import out_of_memory, require_memory
from jspec.common.sharding import MODEL, place
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.fused_mlp import fuse_mlps
from jspec.models.layers import Embedding, Wide
from jspec.models.quantisation import quantisation_of, widened
from jspec.models.weights import Stored, check_shapes, dtype_of, fill, named_variables, weight_files, weights_digest
from jspec.storage.files import read_json, readable_size
from jspec.storage.fingerprints import checksum
from jspec.storage.identity import remembered

if TYPE_CHECKING:
    from jspec.models.model import Model

Checksums = dict[str, tuple[Sequence[int], int]]  # Each tensor's shape and checksum, by name.
_OUTPUT_ROWS, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def read_weights(model: "Model", layers: bool = True) -> "Model":
    """Fill in, in place, the weights that are still only shapes. Without `layers`, theirs stay on the disk."""
    if model.origin.has_layers:
        return model
    is_first_read = _is_unread(model.embed_tokens.weight.get_value())

    def is_wanted(name: str) -> bool:
        return layers if _is_in_a_layer(name) else is_first_read

    def to_device(name: str, array: Any) -> jax.Array:
        return jax.device_put(array) if model.mesh is None else place(array, model.mesh, *model.mesh_axes(name))

    def wanted() -> dict[str, nnx.Variable]:
        """Not kept, or the halves of every MLP would stay in memory beside the fused one."""
        return {name: variable for name, variable in named_variables(model).items() if is_wanted(name)}

    name, is_narrow = model.origin.name, model.dtype.name == "bfloat16"
    if layers and (kind := quantisation_of(read_json(model.origin.folder / "config.json"), name)):
        whole = readable_size(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model)))
        advice = "" if is_narrow else " The dtype bfloat16 takes half of that."
        warn(f"The {kind} weights of {name} are widened to {model.dtype.name}: {whole}.{advice}")
    size = _bytes_on_each_device(model, wanted())
    way_out = "Split it over more devices with tensor_parallel" + ("." if is_narrow else ", or set dtype to bfloat16.")
    require_memory(size, f"Loading {name}", way_out)  # Before anything is downloaded.
    tensors = _tensors_of(model, is_wanted)
    if model.lm_head is None and _OUTPUT_ROWS in tensors:
        _settle_tied_rows(model, tensors)
    with out_of_memory(f"loading {name}, which needs {readable_size(size)} on each device", way_out):
        fill(wanted(), tensors, model.dtype, name, to_device)
        model.origin = replace(model.origin, has_layers=layers)
        return fuse_mlps(model) if layers else model


def _bytes_on_each_device(model: "Model", variables: dict[str, nnx.Variable]) -> float:
    parts = model.mesh.shape[MODEL] if model.mesh else 1
    return sum(
        variable.size * variable.dtype.itemsize / (parts if parts > 1 and MODEL in model.mesh_axes(name) else 1)
        for name, variable in variables.items()
    )


def digest_before_reading(model: "Model") -> str:
    """The hash that the model's weights will have once its layers are read. The others count as they are in memory."""
    stored, variables = layer_checksums(model), named_variables(model)
    layers = {name: variable for name, variable in variables.items() if _is_in_a_layer(name)}
    check_shapes(layers, {name: tuple(shape) for name, (shape, _) in stored.items()}, model.origin.name)
    from_files = {id(variable.get_value()): stored[name][1] for name, variable in layers.items()}
    return weights_digest(model, lambda array: from_files[id(array)] if id(array) in from_files else checksum(array))


def layer_checksums(model: "Model", known: Checksums | None = None) -> Checksums:
    """Of the layers in the model's files, whatever has become of those in memory. They are computed once, a tensor at
    a time. `known` is this function's result on another machine, for the same `source_of_layers`.
    """

    def compute() -> Checksums:
        say(f"Hashing the weights of {model.origin.name}, which is done once.")
        wide = named_variables(model, Wide)
        return {
            name: (tensor.shape, int(checksum(tensor.read().astype(dtype_of(wide.get(name), model.dtype)))))
            for name, tensor in _tensors_of(model, _is_in_a_layer).items()
        }

    return remembered("layer-checksums", source_of_layers(model), lambda: known or compute())


def source_of_layers(model: "Model") -> dict[str, Any]:
    """All that `layer_checksums` depends on: which files, and how they are read."""
    origin, architecture = model.origin, model.architecture()
    if origin.revision is None:
        paths = [(origin.folder / name).resolve() for name in ("config.json", *weight_files(origin.folder))]
        files: Any = [
            (path, (found := path.stat()).st_size, found.st_mtime_ns, found.st_ctime_ns)
            for path in paths
            if path.exists()
        ]
    else:
        files = origin.revision
    reader = {key: architecture.get(key) for key in ("family", "own_parts")}
    return {"files": files, "dtype": model.dtype.name} | reader


def holds_unread_weights(tree: Any) -> bool:
    return any(map(_is_unread, jax.tree.leaves(tree)))


def _is_in_a_layer(name: str) -> bool:
    return name.startswith("layers.")


def _is_unread(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def _tensors_of(model: "Model", is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
    """The checkpoint's tensors, under the model's own names."""
    origin, placeholder = model.origin, Stored((), lambda: np.zeros(()))

    def is_wanted_as_stored(name: str) -> bool:
        adopted = model.adopt(name, placeholder)
        return adopted is not None and is_wanted(adopted[0])

    stored = hub.fetch_tensors(origin.name, origin.folder, origin.revision, is_wanted_as_stored)
    stored = widened(stored, read_json(origin.folder / "config.json"), origin.name)
    return stacked(dict(adopted for item in stored.items() if (adopted := model.adopt(*item))), origin.name)


def _settle_tied_rows(model: "Model", tensors: dict[str, Stored]) -> None:
    """The config ties the output rows to the embedding, yet they are stored. Do as transformers does."""
    if _EMBEDDING not in tensors:
        tensors[_EMBEDDING] = tensors.pop(_OUTPUT_ROWS)
    elif np.array_equal(tensors[_EMBEDDING].read(), tensors[_OUTPUT_ROWS].read()):
        del tensors[_OUTPUT_ROWS]
    else:
        warn(
            f"The config of {model.origin.name} ties its embeddings, but its stored lm_head differs. That one is used."
        )
        model.lm_head = nnx.data(Embedding(nnx.Param(model.embed_tokens.weight.get_value())))
