"""Whether two runs, heads, corpora or recordings are the same.

An identity is a tree of plain values that holds everything a result depends on. A folder stores the identity that it
was made with. A missing key equals None, so a new option that is left unset changes no identity.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.storage.files import Format, PathLike, cache_home, is_read_only, read_json, write_json

# Raise one when a change alters its results. What the earlier version made is then refused, or made again.
ALGORITHMS = {
    "sampling": 1,  # Which text a seed gives.
    "decoding": 1,  # The rounds of the built-in drafters and verifiers.
    "coupling": 2,  # How a coupled drafter scores its choices.
    "greedy_rejection": 2,  # How a tree grows at temperature 0 under a verifier that samples children.
    "features": 1,  # What a tap holds.
    "corpus": 1,
    "kept_replies": 2,  # The tokens of replies that a corpus keeps from its file.
    "training": 1,
}
NOT_RECORDED = "(not recorded)"  # What a migration gives a fact that it cannot know. It matches any value.
DATA_OPTIONS = ("draft", "corpus")  # A method's options that say where its weights lie.


def options_of(config: Any) -> dict[str, Any]:
    """A dataclass's fields. Unlike `asdict`, it copies no value, since one may hold weights."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {name: options_of(one) if dataclasses.is_dataclass(type(one)) else one for name, one in values.items()}


def without(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def label(name: str) -> str:
    """The name of a method, without the folder of any file in it."""
    return re.sub(r"[^+]*/", "", name)


def by_content(described: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest, or a decoder's description, without where its inputs lie. Their hashes say what they are."""
    found = dict(described)
    if "target" in found:
        found["target"] = without(found["target"], "name", "revision")
    for kind in found.keys() & {"drafter", "verifier"}:
        options = {
            name: label(value) if name.endswith("arch") and isinstance(value, str) else value
            for name, value in found[kind].get("options", {}).items()
            if name.removeprefix("second_") not in DATA_OPTIONS
        }
        # Whether a verifier claims to be lossless changes no sample.
        found[kind] = without(found[kind], "lossless") | {"name": label(found[kind]["name"]), "options": options}
    return found


def algorithms(*names: str) -> dict[str, Any]:
    """The versions of the algorithms that a result went through."""
    return {"algorithms": {name: ALGORITHMS[name] for name in names}}


def digest(value: Any) -> str:
    """A short, stable hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Each way in which `current` differs from `stored`, in words. At the top level, only its own keys count."""
    found = (one for one in _changes(stored, current) if one[1] != NOT_RECORDED)
    return list(dict.fromkeys(_in_words(*one) for one in found))


def _in_words(name: str, old: Any, new: Any) -> str:
    if name.rpartition(".")[2] in ("source", "code", "head_code"):  # Two hashes would tell a reader nothing.
        return "the source code of your own method has changed"
    return f"{name} was {old!r:.60} and is now {new!r:.60}"


def is_same(stored: Any, current: Mapping[str, Any]) -> bool:
    return isinstance(stored, Mapping) and not differences(stored, current)


def _changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The dotted name, the old value and the new one, for each value that differs."""
    for key, new in current.items():
        yield from _compare(stored.get(key), new, key)


def _compare(stored: Any, current: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(stored, Mapping) and isinstance(current, Mapping):
        for key in {**stored, **current}:
            yield from _compare(stored.get(key), current.get(key), f"{name}.{key}")
    elif stored != current:
        old, new = (json.loads(json.dumps(value, default=str)) for value in (stored, current))  # A tuple is a list.
        if old != new:
            yield name, old, new


def warn_of_unrecorded(stored: Mapping[str, Any], current: Mapping[str, Any], what: PathLike) -> bool:
    """Name the facts that `what` did not record, and return whether there are any."""
    names = [name for name, old, new in _changes(stored, current) if old == NOT_RECORDED and new is not None]
    if names:
        warn(f"The jspec that made {what} did not record {', '.join(names)}. They are taken to be unchanged.")
    return bool(names)


def claim(path: Path, kind: Format, identity: Mapping[str, Any], **notes: Any) -> None:
    """Mark the folder of `path` as made with `identity`, or refuse one that was made otherwise."""
    if not path.exists():
        others = sorted(entry.name for entry in path.parent.iterdir() if not entry.name.startswith("."))
        require(not others, f"{path.parent} already holds other files ({', '.join(others[:3])}). Use an empty folder.")
        write_json(path, kind.header(settings=identity, **notes))
        return
    header = read_json(path, kind)
    stored = header.get("settings", {})
    changes = differences(stored, identity)
    if changes and not _holds_work(path):  # A run that failed at its start has nothing to protect.
        write_json(path, kind.header(settings=identity, **notes))
        return
    require(
        not changes,
        f"{path.parent} was made with other settings: {'; '.join(changes)}. Restore them, or use another folder.",
    )
    if warn_of_unrecorded(stored, identity, path.parent) and not is_read_only(path.parent):
        write_json(path, header | {"settings": {**stored, **identity}})  # From now on a change to them shows.


def _holds_work(header: Path) -> bool:
    """A feature cache does not count, since it has an identity of its own."""
    others = (entry for entry in header.parent.iterdir() if entry != header and entry.name != "features")
    files = (file for entry in others for file in (entry, *entry.rglob("*")))
    return any(file.is_file() and file.stat().st_size for file in files)


def stored_identities(root: Path, header: str, kind: Format) -> Iterable[tuple[Path, dict[str, Any]]]:
    """Each folder under `root` that has a readable header, with the identity in it."""
    for path in sorted(root.glob(f"*/{header}")):
        try:
            yield path.parent, read_json(path, kind)["settings"]
        except (JspecError, KeyError):
            continue


@dataclasses.dataclass
class ResultStore:
    """A folder of results of one kind. Given as a job's `out`, it finds the job's own folder, or names a new one."""

    root: Path
    chosen: Path | None = None
    label: str = ""  # Goes in front of a new folder's hash, for people.

    def __fspath__(self) -> str:
        return str(self.chosen)

    def choose(self, header: str, kind: Format, identity: Mapping[str, Any]) -> Path:
        words = re.findall(r"[a-z0-9.]+", re.sub(r"\S*/", "", self.label.lower()))
        self.chosen = self.root / f"{'-'.join(words)[:80]}-{digest(identity)}".lstrip("-.")
        if not self.chosen.exists():  # It may have been made under another name.
            stored = stored_identities(self.root, header, kind)
            self.chosen = next((folder for folder, found in stored if is_same(found, identity)), self.chosen)
        return self.chosen


def folder_of(out: PathLike, header: str, kind: Format, identity: Mapping[str, Any]) -> Path:
    return out.choose(header, kind, identity) if isinstance(out, ResultStore) else Path(out)


def disk_cached(kind: str, inputs: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value of `compute()`, kept in the cache under a hash of all the `inputs` that it depends on."""
    path = cache_home() / kind / f"{digest(inputs)}.json"
    with contextlib.suppress(JspecError, KeyError, OSError):
        return read_json(path, Format(1))["value"]
    value = json.loads(json.dumps(compute(), default=str))
    with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
        write_json(path, Format(1).header(value=value))
    return value
