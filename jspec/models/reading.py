"""From a checkpoint's files into a model's variables."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jspec.common.console import warn
from jspec.common.errors import out_of_memory, require_memory
from jspec.common.half_width import HalfWidth, Weight, nodes_of
from jspec.common.memory import readable_size
from jspec.common.sharding import MODEL, place
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.layers import Embedding
from jspec.models.model import Model
from jspec.models.quantisation import quantisation_of, widened
from jspec.models.weights import Stored, fill, named_variables
from jspec.storage.files import read_json
from pallas_kernels import native
from pallas_kernels.common import on_cpu
from pallas_kernels.half_width import HALF

_OUTPUT_ROWS, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def is_in_a_layer(name: str) -> bool:
    return name.startswith("layers.")


def variables_of(model: Model, is_wanted: Callable[[str], bool]) -> dict[str, nnx.Variable]:
    return {name: variable for name, variable in named_variables(model).items() if is_wanted(name)}


def read_into(model: Model, is_wanted: Callable[[str], bool]) -> None:
    """Set the wanted variables from the model's files. What cannot fit is refused before anything is downloaded."""

    def to_device(name: str, array: Any) -> jax.Array:
        return jax.device_put(array) if model.mesh is None else place(array, model.mesh, *model.mesh_axes(name))

    name, is_narrow = model.origin.name, model.dtype.name == "bfloat16"
    size = _bytes_on_each_device(model, variables_of(model, is_wanted))
    way_out = "Split it over more devices with tensor_parallel" + ("." if is_narrow else ", or set dtype to bfloat16.")
    require_memory(size, f"Loading {name}", way_out)
    tensors = stored_tensors(model, is_wanted)
    if model.lm_head is None and _OUTPUT_ROWS in tensors:
        _settle_tied_rows(model, tensors)
    with out_of_memory(f"loading {name}, which needs {readable_size(size)} on each device", way_out):
        fill(variables_of(model, is_wanted), tensors, model.dtype, name, to_device, _may_halve(model))


def _may_halve(model: Model) -> bool:
    """Only the CPU back end has a product for half-width weights, and XLA cannot split that over a mesh."""
    return model.dtype.name == "float32" and model.mesh is None and on_cpu() and native.available()


def warn_of_widening(model: Model) -> None:
    if kind := quantisation_of(read_json(model.origin.folder / "config.json"), model.origin.name):
        whole = readable_size(sum(leaf.size * leaf.dtype.itemsize for leaf in nodes_of(model)))
        advice = "" if model.dtype.name == "bfloat16" else " The dtype bfloat16 takes half of that."
        warn(f"The {kind} weights of {model.origin.name} are widened to {model.dtype.name}: {whole}.{advice}")


def stored_tensors(model: Model, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
    """The checkpoint's tensors, under the model's own names."""
    origin, placeholder = model.origin, Stored((), lambda: np.zeros(()))

    def is_wanted_as_stored(name: str) -> bool:
        adopted = model.adopt(name, placeholder)
        return adopted is not None and is_wanted(adopted[0])

    stored = hub.fetch_tensors(origin.name, origin.folder, origin.revision, is_wanted_as_stored)
    stored = widened(stored, read_json(origin.folder / "config.json"), origin.name)
    return stacked(dict(adopted for item in stored.items() if (adopted := model.adopt(*item))), origin.name)


def _bytes_on_each_device(model: Model, variables: Mapping[str, nnx.Variable]) -> float:
    parts = model.mesh.shape[MODEL] if model.mesh else 1
    config = read_json(model.origin.folder / "config.json")
    saved_as = config.get("dtype") or config.get("torch_dtype")
    is_halved = _may_halve(model) and saved_as == "bfloat16" and not quantisation_of(config, model.origin.name)
    return sum(
        variable.size
        * (HALF if is_halved and isinstance(variable, HalfWidth) else variable.dtype).itemsize
        / (parts if parts > 1 and MODEL in model.mesh_axes(name) else 1)
        for name, variable in variables.items()
    )


def _settle_tied_rows(model: Model, tensors: dict[str, Stored]) -> None:
    """The config ties the output rows to the embedding, yet they are stored. Do as transformers does."""
    if _EMBEDDING not in tensors:
        tensors[_EMBEDDING] = tensors.pop(_OUTPUT_ROWS)
    elif np.array_equal(tensors[_EMBEDDING].read(), tensors[_OUTPUT_ROWS].read()):
        del tensors[_OUTPUT_ROWS]
    else:
        warn(
            f"The config of {model.origin.name} ties its embeddings, but its stored lm_head differs. That one is used."
        )
        model.lm_head = nnx.data(Embedding(Weight(model.embed_tokens.weight.get_value())))
