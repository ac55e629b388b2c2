"""Load and save draft heads.

jspec's own layout is SafeAILab's, with a `jspec` entry in config.json for what that cannot say.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec import plugins
from jspec.errors import JspecError, require
from jspec.files import PathLike, read_json, write_json
from jspec.models import hub
from jspec.models.eagle import ARCHITECTURES
from jspec.models.fused_mlp import separate_mlps
from jspec.models.head import Borrowed, Fixed, Head, check_provenance, check_sizes
from jspec.models.head_formats import FORMAT_VERSION, describe_head, safeailab_config
from jspec.models.layers import Embedding
from jspec.models.model import Model
from jspec.models.weights import (
    TORCH_FILE,
    WEIGHTS_FILE,
    Stored,
    fill,
    named_variables,
    open_tensors,
    open_torch_file,
    write_tensors,
)
from jspec.pytrees import Notes


def load_head(name: PathLike, target: Model, *, arch: str | None = None) -> Head:
    """Load a head in any known format, from a folder or the Hub, in the target's dtype.

    A checkpoint never chooses code to run, so a user's own head needs its `arch`, as `module:attr`.
    """
    folder, revision = hub.fetch(name, ("*.json", *hub.SAFETENSORS), quiet=False)
    config = read_json(folder / "config.json")
    if any(folder.glob("model*.safetensors*")):
        stored = open_tensors(folder)
    else:
        stored = open_torch_file(hub.fetch(name, (TORCH_FILE,), revision, quiet=False)[0] / TORCH_FILE)
    found = describe_head(config, stored, target, folder)
    what = f"The head {name}"
    check_sizes(found.target_sizes, target, what)
    check_provenance(found.notes.get("target"), target, what)
    require(
        arch or found.arch in ARCHITECTURES,
        f"{what} was trained with the architecture {found.arch!r}. jspec runs no code that a checkpoint names, "
        "so give it yourself: --drafter.arch module:attr, or arch= in Python.",
    )
    tensors = {found.own_name(key): tensor for key, tensor in stored.items() if not key.endswith("inv_freq")}
    vocabulary = _read_vocabulary(tensors, target.vocab_size, what)
    factory = plugins.find("architecture", arch or found.arch, ARCHITECTURES)
    head = factory(found.options, target=target, vocabulary=vocabulary, rngs=nnx.Rngs(0), layer_config=found.layer)
    head.notes = nnx.static(Notes(found.notes, arch=factory.name, options=found.options, trained=True))

    for key, table in (("lm_head.weight", head.lm_head.weight), ("embed_tokens.weight", head.embed_tokens.weight)):
        # Other tools need copies of the target's tables. One that is still the target's stays borrowed.
        stored_copy = key in tensors and isinstance(table, Borrowed)
        if stored_copy and np.array_equal(tensors[key].read().astype(target.dtype), table[...]):
            del tensors[key]
    if "lm_head.weight" in tensors and isinstance(head.lm_head.weight, Borrowed):
        head.lm_head = Embedding(nnx.Param(head.lm_head.weight[...]))
    size = head.layer_config.hidden_size
    if "embed_tokens.weight" in tensors or size != target.hidden_size:
        head.embed_tokens = Embedding(Fixed(jnp.zeros((target.vocab_size, size), target.dtype)))
    fill(stored_variables(head), tensors, target.dtype, name)
    return head


def save_head(head: Head, folder: PathLike, *, compact: bool = False) -> None:
    """Write a head that `load_head` reads. `compact` uses bfloat16 and leaves out the target's output rows."""
    arch = head.notes.get("arch") or next((key for key, cls in ARCHITECTURES.items() if type(head) is cls), None)
    config: Any = getattr(head, "config", None)
    options = dataclasses.asdict(config) if dataclasses.is_dataclass(type(config)) else None
    notes = {key: value for key, value in head.notes.items() if key != "trained"}
    notes |= {"arch": arch or type(head).__qualname__, "options": options or notes.get("options", {})}
    tensors = head_tensors(head, with_output_rows=not compact and arch == "eagle3")
    if compact:
        tensors = {key: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x for key, x in tensors.items()}
    write_tensors(Path(folder) / WEIGHTS_FILE, tensors)
    config = safeailab_config(head) | {"jspec": {"format_version": FORMAT_VERSION, **notes}}
    write_json(Path(folder) / "config.json", config)


def stored_variables(head: Head) -> dict[str, nnx.Variable]:
    variables = named_variables(separate_mlps(head)).items()
    return {name: value for name, value in variables if not isinstance(value, Borrowed) and name != "vocabulary"}


def head_tensors(head: Head, with_output_rows: bool) -> dict[str, Any]:
    tensors = {name: np.asarray(variable[...]) for name, variable in stored_variables(head).items()}
    if with_output_rows:
        tensors["lm_head.weight"] = np.asarray(head.lm_head.weight[...])
    if head.vocabulary is not None:
        ids = np.asarray(head.vocabulary[...], np.int64)
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(head.target_sizes[1]), ids)}
    return tensors


def _read_vocabulary(tensors: dict[str, Stored], vocab_size: int, what: str) -> np.ndarray | None:
    """Take `d2t` and `t2d` out of `tensors`, as target ids."""
    offsets, members = tensors.pop("d2t", None), tensors.pop("t2d", None)
    if offsets is None:
        if members is not None and not members.read().all():
            raise JspecError(f"{what} has t2d but no d2t.")
        return None
    ids = np.arange(offsets.shape[0]) + offsets.read()
    require(
        ids.min() >= 0 and ids.max() < vocab_size and len(np.unique(ids)) == len(ids),
        f"{what} has a d2t that does not map to distinct ids below {vocab_size}. It must hold offsets, not ids.",
    )
    require(
        members is None or np.array_equal(np.flatnonzero(members.read()), np.sort(ids)),
        f"{what} has d2t and t2d that name different tokens.",
    )
    return ids
