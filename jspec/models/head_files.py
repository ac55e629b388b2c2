"""Load and save draft heads.

jspec's own layout is SafeAILab's, with a `jspec` entry in config.json for what that cannot say.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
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
from jspec.models.head_formats import FORMAT_VERSION, HeadDescription, describe_head, safeailab_config
from jspec.models.layers import Embedding
from jspec.models.model import Model
from jspec.models.weights import (
    WEIGHTS_FILE,
    Stored,
    fill,
    named_variables,
    write_tensors,
)
from jspec.pytrees import Notes

HEAD_FILES = ("*.json", "README.md")


def load_head(name: PathLike, target: Model, *, arch: str | None = None) -> Head:
    """Load a head in any known format, from a folder or the Hub, in the target's dtype.

    A checkpoint never chooses code to run, so a user's own head needs its `arch`, as `module:attr`.
    """
    folder, revision = hub.fetch(name, HEAD_FILES)
    config, stored = read_json(folder / "config.json"), hub.fetch_tensors(name, folder, revision)
    found = describe_head(config, {key: tensor.shape for key, tensor in stored.items()}, target.vocab_size, folder)
    check_sizes(found.target_sizes, target, f"The head {name}")
    require(
        arch or found.arch in ARCHITECTURES,
        f"The head {name} was trained with the architecture {found.arch!r}. jspec runs no code that a checkpoint "
        "names, so give it yourself: --drafter.arch module:attr, or arch= in Python.",
    )
    tensors = {ours: stored[theirs] for theirs, ours in found.own_names.items()}
    vocabulary = _read_vocabulary(tensors, target.vocab_size, f"The head {name}")

    def is_its_own(key: str, borrowed: nnx.Variable) -> bool:
        """Other tools need copies of the target's tables. One that is still the target's stays borrowed."""
        if key in tensors and np.array_equal(tensors[key].read().astype(target.dtype), borrowed[...]):
            del tensors[key]
        return key in tensors

    head = empty_head(replace(found, arch=arch or found.arch), target, vocabulary, name, is_its_own)
    fill(stored_variables(head), tensors, target.dtype, name)
    return head


def empty_head(
    found: HeadDescription, target: Model, vocabulary: Any, name: PathLike, is_its_own: Callable[[str, Any], bool]
) -> Head:
    """The head that `found` describes, with a place for each tensor. `is_its_own` settles which tables it stores."""
    check_sizes(found.target_sizes, target, f"The head {name}")
    check_provenance(found.notes.get("target"), target, f"The head {name}")
    factory = plugins.find("architecture", found.arch, ARCHITECTURES)
    head = factory(found.options, target=target, vocabulary=vocabulary, rngs=nnx.Rngs(0), layer_config=found.layer)
    head.notes = nnx.static(Notes(found.notes, arch=factory.name, options=found.options, trained=True))
    if isinstance(head.lm_head.weight, Borrowed) and is_its_own("lm_head.weight", head.lm_head.weight):
        head.lm_head = Embedding(nnx.Param(head.lm_head.weight[...]))
    size, embedding = head.layer_config.hidden_size, head.embed_tokens.weight
    if isinstance(embedding, Borrowed) and (is_its_own("embed_tokens.weight", embedding) or size != target.hidden_size):
        head.embed_tokens = Embedding(Fixed(jnp.zeros((target.vocab_size, size), target.dtype)))
    return head


def save_head(head: Head, folder: PathLike, *, compact: bool = False) -> None:
    """Write a head that `load_head` reads. `compact` uses bfloat16 and leaves out the target's output rows."""
    arch = head.notes.get("arch") or next((key for key, cls in ARCHITECTURES.items() if type(head) is cls), None)
    config: Any = getattr(head, "config", None)
    options = dataclasses.asdict(config) if dataclasses.is_dataclass(type(config)) else None
    notes = {key: value for key, value in head.notes.items() if key not in ("trained", "corrections")}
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
