"""The versions of a head's config.json, and what earlier releases made of other tools' configs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jspec.storage.files import Format, read_json

FORMAT = Format(1)  # Of the config's entry `jspec`.


def read_config(folder: Path, is_export: bool) -> dict[str, Any]:
    """A head's config, brought up to date. `is_export` says that jspec wrote it in another tool's format."""
    config = read_json(folder / "config.json")
    if "jspec" in config:
        FORMAT.upgrade(config["jspec"], folder / "config.json")
    elif is_export and "eagle_config" in config and config.get("norm_output") is False:
        # Only 6d2745a wrote this key in SpecForge's format, where it meant the final norm.
        config["norm_logits"] = config.pop("norm_output")
    return config


def notes_for(format: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """6d2745a misread some keys. A head that has one gets a note in its identity, so that those results are stale."""
    taps = "eagle_aux_hidden_state_layer_ids"
    nested_taps = (config.get("eagle_config") or {}).get(taps)
    if format == "specforge":
        misread = ["norm_output" in config, config.get("norm_before_residual"), config.get(taps) and not nested_taps]
    elif format in ("vllm", "safeailab"):
        misread = [nested_taps, *map(config.get, (taps, "target_layer_ids", "norm_output", "norm_before_residual"))]
    else:
        misread = []
    return {"corrections": ["reads its config as the servers do"]} if any(misread) else {}
