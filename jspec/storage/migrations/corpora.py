"""The versions of corpus.json."""

from typing import Any

from jspec.storage.files import Format
from jspec.storage.migrations.results import upgrade_method


def _name_the_samples_file(header: dict[str, Any]) -> None:
    """Format 1 had no shards. A writer that adds to such a corpus turns the file into one, and drops this key."""
    header["samples_file"] = "samples.jsonl"


def _to_version_3(header: dict[str, Any]) -> None:
    """Lengths had fixed defaults, which a command that leaves them unset must still mean for this corpus."""
    settings, defaults = header.get("settings", {}), {"max_new_tokens": 192, "max_length": 1024}
    header["defaulted"] = [name for name, value in defaults.items() if settings.get(name) == value]
    if settings.get("method"):
        upgrade_method(settings["method"])


FORMAT = Format(3, {1: _name_the_samples_file, 2: _to_version_3})
