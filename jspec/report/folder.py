"""Put a report's files into a folder that may hold the user's own, such as a paper's.

A hidden list names each file that a report wrote, with its hash. Only a file that still matches is replaced or removed.
"""

import base64
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from jspec.common.console import say
from jspec.common.errors import require
from jspec.storage.files import Format, atomic, read_json, write_json, writing

PAGE, LIST_FILE, EARLIER = "report.html", ".jspec-report.json", "earlier-report"
FORMAT = Format(1)


def replace_report(folder: Path, files: Mapping[str, bytes], table_names: Iterable[str]) -> None:
    """Write `files`, by their paths in `folder`, and remove what else the last report left, which would pass for this
    one's. `table_names` are those of all the tables that a report can have.
    """
    has_list = (folder / LIST_FILE).exists()
    listed: dict[str, list[str]] = read_json(folder / LIST_FILE, FORMAT).get("files", {}) if has_list else {}
    unlisted = [] if has_list else _unlisted_report(folder, table_names)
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
    _set_aside(folder, unlisted)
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


def _unlisted_report(folder: Path, table_names: Iterable[str]) -> list[str]:
    """The files of a report that has no list: its page, the plots that it embeds, and tables in all three formats."""
    page = (folder / PAGE).read_bytes() if (folder / PAGE).is_file() else b""
    if b"<title>jspec report</title>" not in page:
        return []
    plots = [path.stem for path in folder.glob("plots/*.png") if b"," + base64.b64encode(path.read_bytes()) in page]
    groups = [[f"plots/{name}.{suffix}" for suffix in ("png", "pdf")] for name in plots]
    groups += [[f"tables/{name}.{suffix}" for suffix in ("md", "csv", "tex")] for name in table_names]
    return [PAGE, *(name for group in groups if all((folder / one).is_file() for one in group) for name in group)]


def _set_aside(folder: Path, names: list[str]) -> None:
    """With no hashes, nothing shows whether these have been edited, so they are kept."""
    if not names:
        return
    choices = (folder / (f"{EARLIER}-{number}" if number > 1 else EARLIER) for number in itertools.count(1))
    kept = next(path for path in choices if not path.exists())
    with writing(kept, "The earlier report is intact"):
        for name in reversed(names):  # The page is last, since it identifies the rest.
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
    say(f"The report that was in {folder} is now in {kept}, in case you have edited it.")
