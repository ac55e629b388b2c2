"""How earlier releases wrote recordings and feature caches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jspec.storage.files import Format
from jspec.storage.identity import ALGORITHMS, digest, is_same, without
from jspec.storage.migrations.identities import add_missing, upgrade_settings, upgrade_target

_LAYER_FIELDS = "hidden_size mlp_size heads kv_heads head_size rope norm_eps qkv_bias output_bias mlp_bias qk_norm"


def _from_version_1(header: dict[str, Any]) -> None:
    if not isinstance(identity := header.get("settings"), dict) or "settings" not in identity:  # Another program's.
        return
    if isinstance(identity.get("config"), dict):
        # A finished header is never rewritten, so it could never show an edit of a user's code that it did not record.
        add_missing(identity["config"], own_parts=None)
    upgrade_target(identity)
    upgrade_settings(identity["settings"])
    add_missing(identity, algorithms={"sampling": 1, "features": 1}, jax_threefry_partitionable=True)


FORMAT = Format(2, {1: _from_version_1})


def features_by_sample(folder: Path, key: tuple[str, int]) -> Path:
    """Where version 1 kept a sample's features: one tensor, "features", of all the recording's taps side by side."""
    return folder / "features" / f"{digest(key)}.safetensors"


def is_same_recording(stored: Mapping[str, Any], identity: dict[str, Any]) -> bool:
    if isinstance(config := stored.get("config"), str):  # The first release stored a hash of the config.
        return config == digest(first_layer_text(identity["config"])) and is_same(stored, without(identity, "config"))
    return is_same(stored, identity)


def unmarked_feature_cache(root: Path, identity: dict[str, Any]) -> Path | None:
    """The folder that the first release made for this target, with no header, if there is one."""
    folder = root / digest([identity["weights"], first_layer_text(identity["config"]), identity["dtype"]])
    return folder if folder.is_dir() and ALGORITHMS["features"] == 1 else None


def first_layer_text(now: dict[str, Any]) -> str | None:
    """The `repr` that a layer's config had then, which recordings and feature caches hashed.

    `now` is a model's architecture. None if the layer uses something that was added since.
    """
    names = _LAYER_FIELDS.split()
    if now["own_parts"] or now.get("layer_plans"):  # A window changed nothing then, as sequences stayed within it.
        return None
    rope = "Rope(theta={theta!r}, kind={kind!r}, scaling={scaling!r})".format(**now["rope"])
    fields = (f"{name}={rope}" if name == "rope" else f"{name}={now[name]!r}" for name in names)
    return f"LayerConfig({', '.join(fields)})"
