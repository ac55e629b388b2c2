"""Load a target by Hugging Face name or folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
from flax import nnx
from jax.sharding import Mesh

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.common.sharding import MODEL, checked_mesh
from jspec.models import hub
from jspec.models.checkpoint import read_weights
from jspec.models.config import RopeScaling, complete_config
from jspec.models.families import FAMILIES
from jspec.models.generation_config import read_generation_config
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.model import Model
from jspec.models.origin import Origin
from jspec.models.tokenizer import Tokenizer
from jspec.models.weights import dtype_of, named_variables
from jspec.storage.files import PathLike, read_json

DTypeName = Literal["auto", "float32", "bfloat16"]


def resolve_dtype(dtype: str) -> str:
    if dtype not in ("auto", "float32", "bfloat16"):
        raise unknown("dtype", dtype, ("auto", "float32", "bfloat16"))
    # bfloat16 is slower than float32 on a CPU.
    return dtype if dtype != "auto" else "float32" if jax.default_backend() == "cpu" else "bfloat16"


def load_target(
    name: PathLike = DEFAULT_TARGET,
    *,
    dtype: DTypeName = "auto",
    system: str | None = None,
    chat_template: str | None = None,
    thinking: bool | None = None,
    mesh: Mesh | None = None,
    layers: bool = True,
    rope_scaling: RopeScaling | None = None,
) -> Model:
    """Load a language model with its tokenizer.

    Args:
        name: A folder, a Hugging Face name, or `name@revision`.
        dtype: "float32" or "bfloat16". "auto" is float32 on a CPU and bfloat16 elsewhere.
        system: A system prompt, in place of the template's own.
        chat_template: A Jinja file, or "none" for plain text. The default is the model's own.
        thinking: The thinking switch of templates that have one.
        mesh: Splits the weights along its axis "model", and batches along its axis "data".
        layers: If false, the layers' weights stay on the disk until `evaluate`, `train` or `build_corpus` needs
            them. Exporting a head and replaying a recording never do.
        rope_scaling: Stretch its context by this factor, with YaRN. It can also be the `rope_scaling` object of a
            Qwen model card, as a dict or as JSON.

    Returns:
        The model.
    """
    # The small files come first, so that an unsupported model costs no large download.
    model = outline_of(
        name, dtype, system=system, chat_template=chat_template, thinking=thinking, mesh=mesh, rope_scaling=rope_scaling
    )
    return read_weights(model, layers)


def outline_of(
    name: PathLike, dtype: DTypeName = "auto", *, system: str | None = None, chat_template: str | None = None,
    thinking: bool | None = None, mesh: Mesh | None = None, rope_scaling: RopeScaling | None = None,
) -> Model:  # fmt: skip
    """A model with its tokenizer, and with shapes in place of all its weights."""
    resolved = resolve_dtype(dtype)
    folder, revision = hub.fetch(name, hub.SMALL_FILES)
    config = complete_config(read_json(folder / "config.json"), str(name), rope_scaling)
    model = shapes_of(config, resolved)
    if mesh is not None:
        model.mesh = mesh = checked_mesh(mesh)
        layer, parts = model.layer_config, mesh.shape[MODEL]
        require(
            layer.kv_heads % parts == 0,
            f"Tensor parallelism over {parts} devices does not divide the {layer.heads} heads and {layer.kv_heads} "
            f"key-value heads of {name}. Use a divisor of {layer.kv_heads}.",
        )
    tokenizer, generation = Tokenizer.load(folder, system, chat_template, thinking), read_generation_config(folder)
    end_tokens, corrections = _declared_end_tokens(folder, config, tokenizer), []
    if tokenizer and (closing := tokenizer.turn_end()) is not None and closing not in end_tokens:
        warn(
            f"The chat template ends a reply with {tokenizer.piece(closing)!r}, which {name} does not list as an end "
            "token. It is taken as one.",
            once=True,
        )
        end_tokens += (closing,)
        corrections.append("ends at the template's closing token")
    if tokenizer and tokenizer.keeps_first_space:
        corrections.append("keeps the first space of a continuation")
    architectures = tuple(config.get("architectures") or ())
    model.origin = Origin(
        str(name), revision, tokenizer, end_tokens, architectures, generation, tuple(corrections), False, folder
    )
    return model


def shapes_of(config: Mapping[str, Any], dtype: str) -> Model:
    """The model that a complete config describes, with shapes in place of its weights."""
    model = nnx.eval_shape(lambda: FAMILIES[config["model_type"]](config, _OneKey(0)))
    for variable in named_variables(model).values():
        variable.set_value(jax.ShapeDtypeStruct(variable.shape, dtype_of(variable, dtype)))
    return model


class _OneKey(nnx.Rngs):
    """For building a model of shapes alone. A new key for each weight would take a second."""

    def params(self) -> jax.Array:
        return self.default.key[...]


def _declared_end_tokens(folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    declared = (read_json(path) if path.exists() else config).get("eos_token_id")
    if declared is None and tokenizer is not None:
        declared = tokenizer.end_token
    return () if declared is None else tuple(declared) if isinstance(declared, list) else (declared,)
