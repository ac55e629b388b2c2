"""Load a target by Hugging Face name or folder."""

from typing import Any, Literal

import jax
from jax.sharding import Mesh

from jspec.common.errors import require, unknown
from jspec.common.sharding import MODEL, checked_mesh
from jspec.models import hub
from jspec.models.checkpoint import Checkpoint
from jspec.models.config import RopeScaling, complete_config
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.origin import read_origin
from jspec.models.tokenizer import Tokenizer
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
) -> Any:
    """Load a language model with its tokenizer.

    Args:
        name: A folder, a Hugging Face name, or `name@revision`.
        dtype: "float32" or "bfloat16". "auto" is float32 on a CPU and bfloat16 elsewhere.
        system: A system prompt, in place of the template's own.
        chat_template: A Jinja file, or "none" for plain text. The default is the model's own.
        thinking: The thinking switch of templates that have one.
        mesh: Splits the weights along its axis "model", and batches along its axis "data".
        layers: If false, the layers' weights stay on the disk until `evaluate`, `train` or `build_corpus` needs
            them. Exporting a head and replaying a recording never do, but for the layers whose keys and
            values a drafter reads.
        rope_scaling: Stretch its context by this factor, with YaRN. It can also be the `rope_scaling` object of a
            Qwen model card, as a dict or as JSON.

    Returns:
        The `Model`, or without `layers` its `Checkpoint`.
    """
    # The small files come first, so that an unsupported model costs no large download.
    resolved = resolve_dtype(dtype)
    folder, revision = hub.fetch(name, hub.SMALL_FILES)
    config = complete_config(read_json(folder / "config.json"), str(name), rope_scaling)
    origin = read_origin(str(name), folder, revision, config, Tokenizer.load(folder, system, chat_template, thinking))
    checkpoint = Checkpoint(config, origin, resolved, mesh and checked_mesh(mesh))
    layer, parts = checkpoint.layer_config, checkpoint.mesh.shape[MODEL] if checkpoint.mesh else 1
    for plan in getattr(checkpoint.shapes, "plans", ()):  # Gemma 4's full layers can have fewer.
        layer = plan.sizes if plan.sizes.kv_heads % parts else layer
    require(
        layer.kv_heads % parts == 0,
        f"Tensor parallelism over {parts} devices does not divide the {layer.heads} heads and {layer.kv_heads} "
        f"key-value heads of {name}. Use a divisor of {layer.kv_heads}.",
    )
    return checkpoint.load() if layers else checkpoint
