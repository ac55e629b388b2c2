"""Write a model whose weights have changed, in the layout of the checkpoint that it was loaded from.

That checkpoint says what each tensor is called and how it is arranged, so no family needs code of its own for saving.
"""

import math
import os
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.common.errors import require
from jspec.models import hub
from jspec.models.checkpoint import loaded
from jspec.models.expert_tensors import ONE_EXPERT, stacked
from jspec.models.model import Model
from jspec.models.origin import Origin
from jspec.models.quantisation import widened
from jspec.models.weights import WEIGHTS_FILE, Stored, named_variables, stored_names, stored_shapes, write_tensors
from jspec.storage.files import PathLike, read_json, write_json, write_text, writing

RECORD_FILE = "jspec_saved.json"  # It lists the files that a later save may replace.
SHARD_BYTES = 1 << 30
_TEMPLATE_FILE, _OUTPUT_ROWS, _EMBEDDING = "chat_template.jinja", "lm_head.weight", "embed_tokens.weight"


def save_target(target: Model, folder: PathLike) -> None:
    """Write a model from `load_target`, with its weights as they are now, for `load_target` and transformers.

    Weights are stored in the dtype that they have, so nothing is rounded. The tokenizer, the chat template and the
    tensors that jspec does not run, such as an MTP layer's, come from the model's own files, which must still be there.

    Args:
        target: The model.
        folder: A new or empty one, or one that holds only an earlier save, which is replaced. It never holds a part.
    """
    model, folder = loaded(target), Path(folder).expanduser().resolve()
    require(
        isinstance(model, Model) and model.origin.name != Origin.name,
        "save_target takes a model from load_target, whose files say how to store it. This one has none.",
    )
    origin = model.origin
    require(
        (origin.folder / "config.json").exists(),
        f"{origin.folder} is gone, and saving needs its config, tokenizer and the names of its tensors. Put it back.",
    )
    _require_replaceable(folder)
    config = read_json(origin.folder / "config.json")
    tensors = _tensors(
        model, widened(hub.fetch_tensors(origin.name, origin.folder, origin.revision), config, origin.name)
    )
    new, old = (folder.with_name(f".{os.getpid()}.{stage}.{folder.name}") for stage in ("tmp", "old"))
    with writing(folder, "Its earlier contents are intact"):
        try:
            new.mkdir(parents=True)
            _copy_small_files(origin, new)
            write_json(new / "config.json", _config_of(model, config))
            _write_shards(tensors, new)
            files = sorted(path.name for path in new.iterdir())
            write_json(new / RECORD_FILE, {"changed_from": origin.describe(), "files": files})
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)


def _require_replaceable(folder: Path) -> None:
    require(not folder.is_file(), f"{folder} is a file, but a folder is needed.")
    require(folder != Path.cwd(), f"{folder} is the working folder, which a save would replace. Use another.")
    own = [RECORD_FILE, *read_json(folder / RECORD_FILE).get("files", ())] if (folder / RECORD_FILE).exists() else []
    others = sorted(path.name for path in folder.glob("*") if path.name not in own)
    require(not others, f"{folder} holds {', '.join(others[:3])}, which save_target did not write. Use another folder.")


def _tensors(model: Model, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The model's weights under the names that they are `stored` by, and as they are arranged there."""
    own = _own_tensors(model)
    adopted = {name: model.adopt(name, _places(tensor)) for name, tensor in stored.items()}
    theirs = {one[0]: name for name, one in adopted.items() if one}
    if model.lm_head is None and _OUTPUT_ROWS in theirs:  # Tied rows are stored once, by whichever name was there.
        if _EMBEDDING in theirs:
            del adopted[theirs[_OUTPUT_ROWS]]
        else:
            own[_OUTPUT_ROWS] = own.pop(_EMBEDDING)
    elif model.lm_head is not None and _OUTPUT_ROWS not in theirs:  # The user has untied them.
        adopted[_OUTPUT_ROWS] = _OUTPUT_ROWS, _places(own[_OUTPUT_ROWS])
        stored = {**stored, _OUTPUT_ROWS: own[_OUTPUT_ROWS]}

    places = dict(filter(None, adopted.values()))
    expected = {name: one.shape for name, one in stacked(places, model.origin.name).items()}
    differing = sorted(name for name in {*own, *expected} if name not in own or own[name].shape != expected.get(name))
    require(
        not differing,
        f"The model no longer has the tensors of {model.origin.name}, so its config would not describe it: "
        f"{', '.join(differing[:4])}. Merge what you added into its own weights, and keep their shapes.",
    )
    own.update(_each_expert(model, places))
    return {
        name: stored[name]
        if one is None
        else Stored(stored[name].shape, partial(_put_back, own, *one, stored[name].shape))
        for name, one in adopted.items()
    }


def _own_tensors(model: Model) -> dict[str, Stored]:
    """By the model's own names, with fused weights apart."""
    variables = named_variables(model)
    shapes = stored_shapes(variables)
    return {
        part: Stored(shapes[part], partial(_read, variable, ... if part == name else index))
        for name, variable in variables.items()
        for index, part in enumerate(stored_names(name))
    }


def _read(variable: nnx.Variable, part: Any) -> np.ndarray:
    # Through a copy, since a GPU's array keeps what the host has read of it.
    return np.asarray(jnp.copy(variable[part]))


class _Places(Stored):
    """A tensor whose values are their own places in it. What `adopt` makes of it shows how it moves any tensor."""


def _places(tensor: Stored) -> Stored:
    return _Places(tensor.shape, lambda: np.arange(math.prod(tensor.shape)).reshape(tensor.shape))


def _put_back(own: Mapping[str, Stored], name: str, places: Stored, shape: tuple[int, ...]) -> np.ndarray:
    """The model's tensor `name`, with what its `adopt` did undone."""
    values = own[name].read()
    if isinstance(places, _Places):  # It was taken as it is.
        return values
    moved, restored = places.read().ravel(), np.empty(math.prod(shape), values.dtype)
    require(
        moved.dtype.kind == "i" and np.array_equal(np.sort(moved), np.arange(restored.size)),
        f"The family's `adopt` changes the values of {name}, and does not only move them, so it cannot be saved.",
    )
    restored[moved] = values.ravel()
    return restored.reshape(shape)


def _each_expert(model: Model, adopted: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """For a checkpoint that stores them apart."""
    variables = named_variables(model)
    for match in filter(None, map(ONE_EXPERT.fullmatch, adopted)):
        (prefix, expert, part), shape = match.groups(), adopted[match[0]].shape
        rows = slice(shape[0], None) if part == "up" else slice(shape[0])
        variable = variables[prefix + ("down_proj" if part == "down" else "gate_up_proj")]
        yield match[0], Stored(shape, partial(_read, variable, (int(expert), rows)))


def _config_of(model: Model, stored: Mapping[str, Any]) -> dict[str, Any]:
    """transformers rounds the weights to the dtype that a config states, and ties or quantises as it says."""
    config = {key: value for key, value in stored.items() if key != "quantization_config"}
    dtypes = {variable.dtype for variable in named_variables(model, nnx.Param).values()}
    dtype = max(dtypes, key=lambda one: one.itemsize).name
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    config["tie_word_embeddings"] = model.lm_head is None
    if isinstance(config.get("text_config"), Mapping):
        config["text_config"] = _config_of(model, config["text_config"])
    return config


def _copy_small_files(origin: Origin, folder: Path) -> None:
    tokenizer = origin.tokenizer
    template = tokenizer.template if tokenizer and not tokenizer.has_own_template else None
    # The Python files are for tools that run a checkpoint's own code, which jspec never does.
    for path in (path for pattern in (*hub.SMALL_FILES, "*.py") for path in origin.folder.glob(pattern)):
        is_outdated = path.name.endswith((".index.json", RECORD_FILE)) or (template and path.stem == "chat_template")
        if path.is_file() and not is_outdated:
            shutil.copyfile(path, folder / path.name)
    if template:
        write_text(folder / _TEMPLATE_FILE, template)


def _write_shards(tensors: Mapping[str, Stored], folder: Path) -> None:
    shards = list(_shards(tensors))
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS_FILE, {name: tensor.read() for name, tensor in tensors.items()})
        return
    files, size = dict[str, str](), 0
    for number, names in enumerate(shards, start=1):
        file, arrays = f"model-{number:05}-of-{len(shards):05}.safetensors", {key: tensors[key].read() for key in names}
        write_tensors(folder / file, arrays)
        files |= dict.fromkeys(names, file)
        size += sum(array.nbytes for array in arrays.values())
    write_json(folder / f"{WEIGHTS_FILE}.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _shards(tensors: Mapping[str, Stored]) -> Iterator[list[str]]:
    """The host holds one at a time."""
    names, size = list[str](), 0
    for name, tensor in tensors.items():
        if names and size + 4 * math.prod(tensor.shape) > SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += 4 * math.prod(tensor.shape)
    yield names
