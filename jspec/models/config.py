"""A target's config.json, as its family is given it: the text model's, with every default filled in."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.models.family_table import FAMILIES
from jspec.models.foreign import ENDINGS
from jspec.storage.identity import disk_cached

RopeScaling = float | str | Mapping[str, Any]
_DEFAULTS_OF = {"mimo": "qwen2"}  # Its config class comes with the checkpoint, and jspec runs no such code.


def complete_config(stored: Mapping[str, Any], name: str, rope_scaling: RopeScaling | None = None) -> dict[str, Any]:
    require(not _is_a_head(stored), f"{name} is a draft head, not a language model. Use it with the drafter 'head'.")
    family = stored.get("model_type")
    require(
        family in FAMILIES or family in ENDINGS,
        f"{name} has the architecture {family!r}. jspec runs: {', '.join(FAMILIES)}. With --hidden-states, it also "
        f"trains and measures heads for: {', '.join(sorted(ENDINGS.keys() - FAMILIES.keys()))}.",
    )
    whole = disk_cached("configs", [metadata.version("transformers"), stored], lambda: _with_defaults(stored, name))
    config = whole | {"model_type": family}
    if text := whole.get("text_config"):
        config = text | {"model_type": family, "architectures": whole.get("architectures")}
        config |= {
            key: whole[key] for key in ("tie_word_embeddings", "eos_token_id", "quantization_config") if whole.get(key)
        }
    return config if rope_scaling is None else _with_yarn(config, rope_scaling, name)


def _is_a_head(stored: Mapping[str, Any]) -> bool:
    keys = {"draft_vocab_size", "speculators_model_type", "jspec", "dflash_config", "eagle_config"}
    names = " ".join(stored.get("architectures") or ()).lower()
    return bool(keys & stored.keys()) or any(family in names for family in ("eagle", "dflash", "dspark", "assistant"))


def _with_defaults(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, AutoConfig  # Slow to import, so the result is cached.

    family = _DEFAULTS_OF.get(stored["model_type"], stored["model_type"])
    if family not in CONFIG_MAPPING:
        return dict(stored)
    stored = json.loads(json.dumps(stored), object_hook=_special_float)
    try:
        return AutoConfig.for_model(**{**stored, "model_type": family}).to_dict()
    except Exception as error:  # Its validators raise several unrelated types.
        raise JspecError(f"The config.json of {name} is not valid: {error}") from None


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value


def _with_yarn(config: dict[str, Any], asked: RopeScaling, name: str) -> dict[str, Any]:
    """YaRN (Peng et al., 2024, arXiv:2309.00071), from a factor or from the object that Qwen's model cards give."""
    own = config.get("rope_parameters") or {}
    require(
        own.get("rope_type") == "default",
        f"rope_scaling is for a model with one unscaled RoPE, such as Qwen's, which {name} is not. Leave it out.",
    )
    wrong = JspecError(f'rope_scaling must be a factor above 1, or JSON such as {{"factor": 4.0}}, not {asked!r}.')
    try:
        given = json.loads(asked) if isinstance(asked, str) else asked
    except ValueError:
        raise wrong from None
    options = dict(given) if isinstance(given, Mapping) else {"factor": given}
    kind = options.pop("rope_type", options.pop("type", "yarn"))
    require(kind == "yarn", f"rope_scaling turns on 'yarn', not {kind!r}.")
    # Qwen3 states 40,960 positions, which is the 32,768 that it was trained on and room for a reply.
    trained = options.setdefault(
        "original_max_position_embeddings", 1 << config["max_position_embeddings"].bit_length() - 1
    )
    if not (
        isinstance(factor := options.get("factor"), int | float) and 1 < factor < 2**20 and isinstance(trained, int)
    ):
        raise wrong
    scaled = own | options | {"rope_type": "yarn", "factor": float(factor)}
    return config | {"rope_parameters": scaled, "max_position_embeddings": int(factor * trained)}
