"""The versions of corpus.json, and the forms in which stored hashes of prompts and samples were taken."""

import hashlib
import json
from pathlib import Path
from typing import Any

from jspec.storage.files import Format, read_json, read_lines, write_json
from jspec.storage.migrations.results import upgrade_method

_SAMPLES_FILE = "samples.jsonl"


def _name_the_samples_file(header: dict[str, Any]) -> None:
    """Format 1 had no shards. A writer that adds to such a corpus turns the file into one, and drops this key."""
    header["samples_file"] = _SAMPLES_FILE


def _to_version_3(header: dict[str, Any]) -> None:
    """Lengths had fixed defaults, which a command that leaves them unset must still mean for this corpus."""
    settings, defaults = header.get("settings", {}), {"max_new_tokens": 192, "max_length": 1024}
    header["defaulted"] = [name for name, value in defaults.items() if settings.get(name) == value]
    if settings.get("method"):
        upgrade_method(settings["method"])


FORMAT = Format(3, {1: _name_the_samples_file, 2: _to_version_3})


def unsharded_rows(path: Path) -> list[dict[str, Any]]:
    """The samples that the header at `path` keeps outside shards, each with its `index` among the prompts."""
    rows = read_lines(path.with_name(_SAMPLES_FILE)) if "samples_file" in read_json(path, FORMAT) else ()
    return [{"index": index} | row for index, row in enumerate(rows)]


def drop_samples_file(path: Path) -> None:
    """Call this once they are in a shard. The header changes first, so a kill leaves a whole corpus."""
    header = read_json(path, FORMAT)
    if header.pop("samples_file", None):
        write_json(path, header)
        path.with_name(_SAMPLES_FILE).unlink(missing_ok=True)


def prompt_as_hashed(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 hashed these fields even when they were unset. Any other counts only when it is set."""
    always = ("id", "turns", "category", "prompt_ids", "system", "replies")
    return {name: value for name, value in fields.items() if value or name in always}


class ListDigest:
    """`identity.digest` of a list that comes in pieces. Format 1 hashed whole lists, which no longer fit in memory."""

    def __init__(self) -> None:
        self._hash, self._separator = hashlib.sha256(b"["), ""

    def extend(self, items: list[Any]) -> None:
        self._hash.update((self._separator + json.dumps(items, sort_keys=True, default=str)[1:-1]).encode())
        self._separator = ", "

    def digest(self) -> str:
        closed = self._hash.copy()
        closed.update(b"]")
        return closed.hexdigest()[:16]
