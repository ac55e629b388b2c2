"""The versions of corpus.json, and the forms in which stored hashes of prompts and samples were taken."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jspec.storage.files import Format, read_json, read_lines, write_json
from jspec.storage.identity import NOT_RECORDED, by_content
from jspec.storage.migrations.identities import add_missing, rename_methods, upgrade_method, upgrade_target

_SAMPLES_FILE = "samples.jsonl"


def _to_version_2(header: dict[str, Any]) -> None:
    """Version 1 had no shards, and fewer options. A writer turns its file into a shard, and drops `samples_file`."""
    header["samples_file"] = _SAMPLES_FILE
    settings = header.get("settings", {})
    add_missing(settings, top_k=0, top_p=1.0, repetition_penalty=1.0, stop=[], loop_filter=True, parts=1)
    algorithms = {"sampling": 1, "corpus": 1} | ({"kept_replies": 1} if settings.get("keep_replies") else {})
    add_missing(settings, dtype=NOT_RECORDED, algorithms=algorithms, jax_threefry_partitionable=True)


def _to_version_3(header: dict[str, Any]) -> None:
    """Lengths had fixed defaults, which a command that leaves them unset must still mean for this corpus."""
    settings, defaults = header.get("settings", {}), {"max_new_tokens": 192, "max_length": 1024}
    header["defaulted"] = [name for name, value in defaults.items() if settings.get(name) == value]
    if settings.get("method"):
        rename_methods(settings["method"])


def _to_version_4(header: dict[str, Any]) -> None:
    """A drafter was known by its path as well as its content."""
    settings = header.get("settings", {})
    upgrade_target(settings.get("target", {}))
    if settings.get("method"):
        upgrade_method(settings["method"], settings.get("target"))
        settings["method"] = by_content(settings["method"])


FORMAT = Format(4, {1: _to_version_2, 2: _to_version_3, 3: _to_version_4})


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


def find_failed_rows(notes: dict[str, Any], sources: range, with_samples: Iterable[int]) -> None:
    """In the `notes` of a shard of format 2, list the failed rows, which it only counted.

    They are among those of its `sources` that have no sample. One that failed in a later turn cannot be found.
    """
    cause, tally = "replies left out: the request failed", notes.get("tally", {})
    if cause in tally:
        (count, first), empty = tally.pop(cause), sorted({*sources} - {*with_samples})
        notes["failed"] = [(source, first) for source in empty]
        if count > len(empty):
            tally[cause] = count - len(empty), first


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
