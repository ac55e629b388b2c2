"""Load and save draft heads."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.common.errors import JspecError, require
from jspec.common.half_width import Weight
from jspec.common.pytrees import Notes
from jspec.core import plugins
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.block import BlockHead
from jspec.heads.formats import describe_head
from jspec.heads.formats.blocks import MASK_EMBEDDING_FILE
from jspec.heads.formats.reading import HeadDescription, HeadFiles, card_of_export
from jspec.heads.formats.writing import head_tensors, llama_config, stored_variables
from jspec.heads.head import Borrowed, Fixed, Head, check_sizes
from jspec.heads.shipped import is_shipped_name, located
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.layers import Embedding, Wide
from jspec.models.outline import Outline
from jspec.models.quantisation import widened
from jspec.models.weights import WEIGHTS_FILE, Stored, fill, named_variables, weight_files, write_tensors
from jspec.storage.files import PathLike, atomic, read_json, write_json
from jspec.storage.identity import is_same
from jspec.storage.migrations import heads, training

HEAD_FILES = ("*.json", "README.md", MASK_EMBEDDING_FILE)
_TRAINING_FILE = "training.json"


def load_head(name: PathLike, target: Outline, *, arch: str | None = None) -> Head:
    """Load a head in any known format.

    Args:
        name: A folder or a Hugging Face name. "shipped" is the newest head that ships, and "shipped@N" is number N.
        target: The model that it drafts for.
        arch: For your own architecture, its class as `module:attr`. A checkpoint never chooses code to run.

    Returns:
        The head, in the target's dtype. `head.drafter()` runs it.
    """
    name = located(name, target)
    folder, revision = hub.fetch(name, HEAD_FILES)
    config = _read_config(folder)
    stored = widened(hub.fetch_tensors(name, folder, revision), config, name)
    files = HeadFiles(folder, config, {key: tensor.shape for key, tensor in stored.items()}, len(target.layers))
    found = describe_for(target, files, name, arch)
    tensors = stacked({ours: stored[theirs] for theirs, ours in found.own_names.items()}, name)
    vocabulary = _read_vocabulary(tensors, target.vocab_size, f"The head {name}")

    def is_its_own(key: str, borrowed: nnx.Variable) -> bool:
        """Other tools need copies of the target's tables. One that is still the target's stays borrowed."""
        if key in tensors and np.array_equal(tensors[key].read().astype(target.dtype), borrowed[...]):
            del tensors[key]
        return key in tensors

    target.check_provenance(found.notes.get("target"), f"The head {name}")
    head = empty_head(found, target, vocabulary, name, is_its_own)
    fill(stored_variables(head), tensors, target.dtype, name)
    return head.within(window) if (window := head.notes.get("window")) else head


def open_head(name: PathLike, target_layers: int | None = None) -> HeadFiles:
    """A stored head's config and the shapes of its tensors. No weights are read."""
    folder, revision = hub.fetch(name, HEAD_FILES)
    return HeadFiles(folder, _read_config(folder), hub.tensor_shapes(name, folder, revision), target_layers)


def _read_config(folder: Path) -> dict[str, Any]:
    unfinished = (folder / _TRAINING_FILE).exists() and not (folder / "config.json").exists()
    require(not unfinished, f"The training in {folder} has not finished. Run its command again to finish it.")
    return heads.read_config(folder, is_export=bool(card_of_export(folder)))


def predicted_tokens_of(name: PathLike) -> int | None:
    """How many tokens a stored block head drafts. None for any other head, and for one that is not yet trained."""
    if is_shipped_name(name) or not (hub.fetch(name, HEAD_FILES)[0] / "config.json").exists():
        return None
    found = describe_head(open_head(name))
    is_block = issubclass(ARCHITECTURES.get(found.arch, Head), BlockHead)
    return found.options["block_size"] - (not found.options["shifted"]) if is_block else None


def describe_for(target: Outline, files: HeadFiles, name: PathLike, arch: str | None = None) -> HeadDescription:
    """The head in `files`, which must have the sizes of `target`."""
    found, sizes = describe_head(files), files.target_sizes(target.vocab_size)
    found.check_target(target, name)
    require(
        sizes[0] == target.hidden_size or not any("model.layers.0." in key for key in files.shapes),
        f"{name} is a language model of another size, and not a head for this target. Use the drafter 'model'.",
    )
    check_sizes(sizes, target, f"The head {name}")
    require(
        arch or found.arch in ARCHITECTURES,
        f"The head {name} was trained with the architecture {found.arch!r}. jspec runs no code that a checkpoint "
        "names, so give it yourself: --drafter.arch FILE.py:CLASS, or arch= in Python.",
    )
    return replace(found, arch=arch or found.arch)


def empty_head(
    found: HeadDescription, target: Outline, vocabulary: Any, name: PathLike, is_its_own: Callable[[str, Any], bool]
) -> Head:
    """The head that `found` describes, with random weights. `is_its_own` says which tables it does not borrow."""
    require(
        found.target_layers in (None, len(target.layers)),
        f"The head {name} is for a target of {found.target_layers} layers, but {target.origin.name} has "
        f"{len(target.layers)}. Use the target it was trained for.",
    )
    factory = plugins.find("architecture", found.arch, ARCHITECTURES)
    head = factory(found.options, target=target, vocabulary=vocabulary, rngs=nnx.Rngs(0), layer_config=found.layer)
    head.notes = nnx.static(Notes(head.notes | found.notes, arch=factory.name, options=found.options, trained=True))
    if isinstance(head.lm_head.weight, Borrowed) and is_its_own("lm_head.weight", head.lm_head.weight):
        head.lm_head = Embedding(Weight(head.lm_head.weight[...]))
    size, embedding = head.layer_config.hidden_size, head.embed_tokens.weight
    if isinstance(embedding, Borrowed) and (is_its_own("embed_tokens.weight", embedding) or size != target.hidden_size):
        head.embed_tokens = Embedding(Fixed(jnp.zeros((target.vocab_size, size), target.dtype)))
    return head


def save_head(head: Head, folder: PathLike, *, compact: bool = False) -> None:
    """Write a head for `load_head`.

    Args:
        head: The head.
        folder: Where config.json and model.safetensors go. A head that was saved there is replaced. A folder that
            holds a model, an export or another head's training is refused.
        compact: Store bfloat16, and leave out the output rows that are the target's.
    """
    _require_replaceable(Path(folder), head)
    write_head(head, Path(folder), compact)


def _require_replaceable(folder: Path, head: Head) -> None:
    stored = None
    with contextlib.suppress(JspecError):
        stored = read_json(folder / "config.json").get("jspec")
    others = [name for name in ("config.json", *weight_files(folder)) if (folder / name).exists()]
    require(
        stored or not others,
        f"{folder} holds {' and '.join(others[:2])}, which save_head did not write. Use another folder.",
    )
    if (folder / _TRAINING_FILE).exists():  # Run again, that training would take this head for its result.
        runs = read_json(folder / _TRAINING_FILE, training.FORMAT).get("settings"), (stored or {}).get("training")
        require(
            "training" in head.notes and any(is_same(run, head.notes["training"]) for run in runs),
            f"{folder} holds the training of another head. Use another folder.",
        )


def write_head(head: Head, folder: Path, compact: bool = False) -> None:
    """As `save_head`, into a folder that the caller has claimed."""
    arch = head.notes.get("arch") or next((key for key, cls in ARCHITECTURES.items() if type(head) is cls), None)
    config: Any = getattr(head, "config", None)
    options = dataclasses.asdict(config) if dataclasses.is_dataclass(type(config)) else None
    notes = {key: value for key, value in head.notes.items() if key not in ("trained", "layout_from_config")}
    if "target" in notes:  # It holds all that built_for does.
        notes.pop("built_for", None)
    notes |= {"arch": arch or type(head).__qualname__, "options": options or notes.get("options", {})}
    tensors = head_tensors(head, output_rows=not compact)
    if compact:
        wide = named_variables(head, Wide)
        tensors |= {
            key: x.astype(jnp.bfloat16) for key, x in tensors.items() if x.dtype == np.float32 and key not in wide
        }
    # The config is written first and put in place last, so a full disk cannot leave it beside another head's weights.
    with atomic(folder / "config.json") as config_file:
        write_json(config_file, llama_config(head) | {"jspec": heads.FORMAT.header(**notes)})
        write_tensors(folder / WEIGHTS_FILE, tensors)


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
