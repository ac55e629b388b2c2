"""The versions of a head's config.json."""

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
