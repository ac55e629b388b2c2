"""Put a report's files into a folder that may hold the user's own, such as a paper's.

A hidden list names each file that a report wrote, with its hash. Only a file that still matches is replaced or removed.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from jspec.common.errors import require
from jspec.storage.files import atomic, read_json, write_json
from jspec.storage.migrations.reports import FORMAT, PAGE, set_aside, unlisted_files

LIST_FILE = ".jspec-report.json"


def replace_report(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by their paths in `folder`. Remove the last report's other files, which would look current."""
    has_list = (folder / LIST_FILE).exists()
    listed: dict[str, list[str]] = read_json(folder / LIST_FILE, FORMAT).get("files", {}) if has_list else {}
    unlisted = [] if has_list else unlisted_files(folder)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    paths = [folder / PAGE, *folder.glob("tables/*"), *folder.glob("plots/*")]
    present = [path.relative_to(folder).as_posix() for path in paths if path.exists()]
    found = {name: _hash(folder / name) for name in present if name in files or name in listed}
    own = {name: hash for name, hash in found.items() if hash in (*listed.get(name, ()), hashes.get(name))}
    others = sorted(found.keys() & files.keys() - {*own, *unlisted})
    require(
        not others,
        f"The report would overwrite {', '.join(others)} in {folder}, which jspec did not write, or you have edited. "
        "Rename that, or choose another folder with --out. Nothing was changed.",
    )
    set_aside(folder, unlisted)
    # Until the end both versions are listed, so that a report that is cut short can be made again.
    both = {name: [side[name] for side in (own, hashes) if name in side] for name in own | hashes}
    write_json(folder / LIST_FILE, FORMAT.header(files=both))
    for name, data in files.items():
        with atomic(folder / name) as temporary:
            temporary.write_bytes(data)
    for name in own.keys() - files.keys():
        (folder / name).unlink()
    write_json(folder / LIST_FILE, FORMAT.header(files={name: [hash] for name, hash in hashes.items()}))


def _hash(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
