"""Load a target by Hugging Face name or folder."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import jax
from flax import nnx
from jax.sharding import Mesh

from jspec.console import warn
from jspec.errors import JspecError, out_of_memory, require, unknown
from jspec.files import PathLike, read_json, remembered
from jspec.models import hub
from jspec.models.fused_mlp import fuse_mlps
from jspec.models.gpt2 import GPT2
from jspec.models.llama import Llama
from jspec.models.model import Model, Origin
from jspec.models.tokenizer import Tokenizer
from jspec.models.weights import fill, named_variables, open_tensors
from jspec.sharding import MODEL, checked_mesh, place

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES: dict[str, type[Model]] = {"llama": Llama, "mistral": Llama, "qwen2": Llama, "qwen3": Llama, "gpt2": GPT2}

DTypeName = Literal["auto", "float32", "bfloat16"]


class _OneKey(nnx.Rngs):
    """For building a model of shapes alone. A new key for each weight would take a second."""

    def params(self) -> jax.Array:
        return self.default.key[...]


def resolve_dtype(dtype: str) -> str:
    if dtype not in ("auto", "float32", "bfloat16"):
        raise unknown("dtype", dtype, ("auto", "float32", "bfloat16"))
    # bfloat16 is slower than float32 on a CPU.
    return dtype if dtype != "auto" else "float32" if jax.default_backend() == "cpu" else "bfloat16"


@out_of_memory("loading the model", "Raise tensor_parallel, or set dtype to bfloat16.")
def load_target(
    name: PathLike = DEFAULT_TARGET,
    *,
    dtype: DTypeName = "auto",
    system: str | None = None,
    chat_template: str | None = None,
    thinking: bool | None = None,
    mesh: Mesh | None = None,
) -> Model:
    """Load a model with its tokenizer and end tokens. `name` is a folder, a Hub name, or `name@revision`.

    `system` replaces the template's system prompt. `chat_template` is a Jinja file, or "none" for
    plain text. `thinking` sets the switch of templates that have one. `mesh` splits the weights
    along its axis "model", and batches along its axis "data".
    """
    resolved = resolve_dtype(dtype)
    # The small files come first, so that an unsupported model costs no large download.
    folder, revision = hub.fetch(name, hub.SMALL_FILES)
    config = _read_config(folder, str(name))
    model = nnx.eval_shape(lambda: FAMILIES[config["model_type"]](config, _OneKey(0)))
    if mesh is not None:
        model.mesh = mesh = checked_mesh(mesh)
        layer, parts = model.layer_config, mesh.shape[MODEL]
        require(
            layer.kv_heads % parts == 0,
            f"Tensor parallelism over {parts} devices does not divide the {layer.heads} heads and {layer.kv_heads} "
            f"key-value heads of {name}. Use a divisor of {layer.kv_heads}.",
        )
    tokenizer = Tokenizer.load(folder, system, chat_template, thinking)

    def to_device(key: str, array: Any) -> jax.Array:
        return jax.device_put(array) if mesh is None else place(array, mesh, *model.mesh_axes(key))

    hub.fetch(name, hub.SAFETENSORS, revision, quiet=any(folder.glob("*.safetensors")))
    tensors = dict(adopted for stored in open_tensors(folder).items() if (adopted := model.adopt(*stored)))
    fill(named_variables(model), tensors, resolved, name, to_device)
    fuse_mlps(model)
    end_tokens, architectures = _end_tokens(folder, config, tokenizer), tuple(config.get("architectures") or ())
    model.origin = Origin(str(name), revision, tokenizer, end_tokens, architectures)
    return model


def _read_config(folder: Path, name: str) -> dict[str, Any]:
    stored = read_json(folder / "config.json")
    require(
        not {"draft_vocab_size", "speculators_model_type", "jspec"} & stored.keys(),
        f"{name} is a draft head, not a language model. Use it with the drafter 'eagle'.",
    )
    family = stored.get("model_type")
    require(family in FAMILIES, f"{name} has the architecture {family!r}. jspec supports: {', '.join(FAMILIES)}.")
    require(not stored.get("quantization_config"), f"{name} has quantised weights, which are not supported.")
    config = remembered("configs", [metadata.version("transformers"), stored], lambda: _with_defaults(stored, name))
    window = _sliding_window(config)
    if window is not None and window < config["max_position_embeddings"]:
        warn(f"{name} uses a sliding window, which is not supported, so sequences are limited to its {window} tokens.")
        config["max_position_embeddings"] = window
    return config


def _with_defaults(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    from transformers import AutoConfig  # Slow to import, so the result is remembered.

    try:
        return AutoConfig.for_model(**stored).to_dict()
    except Exception as error:  # Its validators raise several unrelated types.
        raise JspecError(f"The config.json of {name} is not valid: {error}") from None


def _sliding_window(config: Mapping[str, Any]) -> int | None:
    kinds = config.get("layer_types") or (["sliding_attention"] if config["model_type"] == "mistral" else [])
    return config.get("sliding_window") if "sliding_attention" in kinds else None


def _end_tokens(folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    declared = (read_json(path) if path.exists() else config).get("eos_token_id")
    if declared is None and tokenizer is not None:
        declared = tokenizer.end_token
    return () if declared is None else tuple(declared) if isinstance(declared, list) else (declared,)
