"""How earlier releases wrote recordings and feature caches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jspec.storage.files import Format
from jspec.storage.identity import Fields, algorithms, digest, is_same

# Version 1 named a file of features by its sample's id and turn. Finished recordings are never rewritten.
FORMAT = Format(2, {1: lambda header: None})

_LAYER_FIELDS = "hidden_size mlp_size heads kv_heads head_size rope norm_eps qkv_bias output_bias mlp_bias qk_norm"


def features_by_sample(folder: Path, key: tuple[str, int]) -> Path:
    """Where version 1 kept a sample's features: one tensor, "features", of all the recording's taps side by side."""
    return folder / "features" / f"{digest(key)}.safetensors"


def is_same_recording(stored: Mapping[str, Any], identity: Fields) -> bool:
    if isinstance(config := stored.get("config"), str):  # The first release stored a hash of the config.
        return config == digest(first_layer_text(identity["config"])) and is_same(stored, identity.without("config"))
    # A header from before users' own code was recorded cannot show an edit, so it serves no model that has some.
    return is_same(stored, identity) and (config or {}).get("own_parts") == identity["config"].get("own_parts")


def unmarked_feature_cache(root: Path, identity: Fields) -> Path | None:
    """The folder that the first release made for this target, with no header, if there is one."""
    folder = root / digest([identity["weights"], first_layer_text(identity["config"]), identity["dtype"]])
    return folder if folder.is_dir() and is_same({}, algorithms("features")) else None


def first_layer_text(now: Fields) -> str | None:
    """The `repr` that a layer's config had then, which recordings and feature caches hashed.

    `now` is a model's architecture. None if the layer uses something that was added since.
    """
    names = _LAYER_FIELDS.split()
    # That release kept sequences within a window, where it changes nothing.
    if "rope" not in now or any(now[name] != now.defaults[name] for name in now.defaults.keys() - {*names, "windows"}):
        return None
    rope = "Rope(theta={theta!r}, kind={kind!r}, scaling={scaling!r})".format(**now["rope"])
    fields = (f"{name}={rope}" if name == "rope" else f"{name}={now[name]!r}" for name in names)
    return f"LayerConfig({', '.join(fields)})"
