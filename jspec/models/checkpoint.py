"""A target's weights, from its files into the model, or only as far as their hash."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from jspec.common.console import say, warn
from jspec.common.errors import out_of_memory
from jspec.common.sharding import place
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.fused_mlp import fuse_mlps
from jspec.models.layers import Embedding
from jspec.models.quantisation import quantisation_of, widened
from jspec.models.weights import Stored, fill, named_variables, weight_files, weights_digest
from jspec.storage.files import read_json, readable_size
from jspec.storage.identity import remembered

if TYPE_CHECKING:
    from jspec.models.model import Model

_OUTPUT_ROWS, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


@out_of_memory("loading the model", "Raise tensor_parallel, or set dtype to bfloat16.")
def read_weights(model: "Model", layers: bool = True) -> "Model":
    """Fill in, in place, the weights that are still only shapes. Without `layers`, theirs stay on the disk."""
    if model.origin.has_layers:
        return model
    is_first_read = _is_unread(model.embed_tokens.weight.get_value())

    def is_wanted(name: str) -> bool:
        return layers if name.startswith("layers.") else is_first_read

    def to_device(name: str, array: Any) -> jax.Array:
        return jax.device_put(array) if model.mesh is None else place(array, model.mesh, *model.mesh_axes(name))

    if layers and (kind := quantisation_of(read_json(model.origin.folder / "config.json"), model.origin.name)):
        size = readable_size(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model)))
        advice = "" if model.dtype.name == "bfloat16" else " The dtype bfloat16 takes half of that."
        warn(f"The {kind} weights of {model.origin.name} are widened to {model.dtype.name}: {size}.{advice}")
    tensors = _tensors_of(model, is_wanted)
    if model.lm_head is None and _OUTPUT_ROWS in tensors:
        _settle_tied_rows(model, tensors)
    variables = {name: variable for name, variable in named_variables(model).items() if is_wanted(name)}
    fill(variables, tensors, model.dtype, model.origin.name, to_device)
    del variables  # Or the halves of every MLP would stay in memory beside the fused one.
    model.origin = replace(model.origin, has_layers=layers)
    return fuse_mlps(model) if layers else model


def digest_of_files(model: "Model", known: str | None = None) -> str:
    """The hash that the model's weights will have once its layers are read. `known` is that hash, from elsewhere.

    Otherwise the layers are hashed once, a tensor at a time, and the result is remembered.
    """
    origin = model.origin
    if origin.revision is None:
        paths = [(origin.folder / name).resolve() for name in weight_files(origin.folder)]
        files: Any = [
            (path, (found := path.stat()).st_size, found.st_mtime_ns, found.st_ctime_ns)
            for path in paths
            if path.exists()
        ]
    else:
        files = origin.revision

    def compute() -> str:
        say(f"Hashing the weights of {origin.name}, which is done once.")
        tensors = _tensors_of(model, lambda name: name.startswith("layers."))
        names = {id(variable.get_value()): name for name, variable in named_variables(model).items()}
        return weights_digest(model, lambda x: tensors[names[id(x)]].read().astype(x.dtype) if _is_unread(x) else x)

    inputs = [files, model.dtype.name, model.architecture(), model.lm_head is None]
    return remembered("weights", inputs, lambda: known or compute())


def holds_unread_weights(tree: Any) -> bool:
    return any(map(_is_unread, jax.tree.leaves(tree)))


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
