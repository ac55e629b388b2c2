"""Will a head load, and will an engine read it as jspec does? This reads only configs and tensor headers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.common.errors import JspecError
from jspec.deploy.engines import ENGINES, EngineName, no_code_for, support_for
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files import describe_for, empty_head, open_head
from jspec.heads.files.own_target import loading_target_of
from jspec.heads.formats import describe_head, format_of
from jspec.heads.formats.reading import HeadDescription, HeadFiles
from jspec.heads.formats.writing import stored_variables
from jspec.heads.head import Head
from jspec.heads.shipped import located
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.loading import load_target
from jspec.models.outline import Outline
from jspec.models.rope import Rope
from jspec.models.weights import Stored, check_shapes
from jspec.storage.files import PathLike


@dataclass(frozen=True)
class HeadCheck:
    """What `check_head` found."""

    facts: dict[str, Any]
    """The head's target, format, architecture, taps and sizes."""
    problems: list[str]
    """Each with its way out. Empty if all is well."""


def check_head(name: PathLike, target: str | None = None, engine: EngineName | None = None) -> HeadCheck:
    """Say whether a head will load, and whether an engine will run it as jspec does. No weights are read.

    Args:
        name: A folder or a Hugging Face name. A head in jspec's own format is judged as `export_for` would write it,
            and any other as its files are.
        target: The model that it drafts for. The default is the one that the head names, or else jspec's default.
        engine: "vllm", "sglang", "llama.cpp" or "openvino".
    """
    with loading_target_of(name, target, hub.DEFAULT_TARGET) as target:
        checkpoint = load_target(target, layers=False)
    model, name = checkpoint.shapes, located(name, target)
    files = open_head(name, len(model.layers))
    facts: dict[str, Any] = {"target": model.origin.name, "format": format_of(files)}
    try:
        facts["architecture"] = arch = describe_head(files).arch
        if engine and arch not in ARCHITECTURES:
            return HeadCheck(facts, [no_code_for(arch, engine)])
        found = describe_for(model, files, name)
        checkpoint.check_provenance(found.notes.get("target"), f"The head {name}")
        head = _head_of_shapes(found, files, model, name)
    except JspecError as error:
        return HeadCheck(facts, [f"jspec cannot load it: {error}"])
    facts |= {"taps": head.taps, "layers": head.cache_layers, "draft vocabulary": head.lm_head.weight.shape[0]}
    return HeadCheck(facts, _problems_in(engine, files, head, model) if engine else [])


def _head_of_shapes(found: HeadDescription, files: HeadFiles, model: Outline, name: PathLike) -> Head:
    """The head that `load_head` would give, with a shape in place of each array."""
    unread = {ours: Stored(files.shapes[theirs], lambda: np.zeros(())) for theirs, ours in found.own_names.items()}
    own = {key: tensor.shape for key, tensor in stacked(unread, name).items() if key not in ("d2t", "t2d")}

    def build(model: Outline) -> Head:
        vocabulary = jnp.arange(files.shapes["d2t"][0]) if "d2t" in files.shapes else None
        head = empty_head(found, model, vocabulary, name, lambda key, _: key in own)
        check_shapes(stored_variables(head), own, name)
        return head

    return jax.eval_shape(build, model)


def _problems_in(engine: str, files: HeadFiles, head: Head, target: Outline) -> list[str]:
    is_native = format_of(files) == "jspec"
    # Other tools store copies of the target's tables, which only their weights would tell from a head's own.
    support = support_for(head, target, engine, () if is_native else ("own embedding", "own output rows"))
    if isinstance(support, list):
        return support
    found = (
        [] if is_native else [*_in_every_engine(files, head), *ENGINES[engine].misreadings(files, head, support.kind)]
    )
    return [f"{problem} `jspec export --for {engine}` writes files that it reads alike." for problem in found]


def _in_every_engine(files: HeadFiles, head: Head) -> Iterator[str]:
    if head.drafter_name in ("mtp", "assistant"):  # Its layer is read as the target's are.
        return
    layer = head.layer_config
    if layer.head_size != (files.config.get("head_dim") or layer.head_size):
        yield f"It uses the head_dim of {files.config['head_dim']}, and jspec {layer.head_size}."
    if Rope.from_json(files.layer_json).fraction != layer.rope.fraction:
        yield "It obeys partial_rotary_factor, which the code that trains heads ignores."
    if "lm_head.weight" not in files.shapes and head.lm_head.weight.shape[0] != head.target_sizes[1]:
        yield "It needs lm_head.weight for a reduced vocabulary."
