"""From whatever names some data, to its rows: a file, a folder, a glob, a Hub path, a list of paths, or objects."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import pyarrow as pa

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.data.readers import KINDS, Row, check_whole, kind_of, read_rows, table_row, table_rows
from jspec.models.hub import cause_of
from jspec.storage.files import PathLike

_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[cs]e|notice)(\.\w+)?|.*\.(md|py|ya?ml)", re.IGNORECASE
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation)(?![a-z])")
# As in huggingface_hub, only the Hub's own refs may have plain slashes. Other revisions write them as %2F.
_HUB_PATH = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(.*))?")


def rows_of(source: PathLike | Iterable[Any], column: str | None = None) -> Iterator[Row]:
    if isinstance(source, str | os.PathLike):
        return _rows_of_files(files_of(source), column)
    require(
        (isinstance(source, Iterable) or hasattr(source, "__getitem__")) and not isinstance(source, Mapping | bytes),
        f"Prompts cannot come from a {type(source).__name__}. Give a path, a list of rows, or one split of a data set.",
    )
    if hasattr(source, "__arrow_c_stream__"):  # A table of pyarrow, pandas or Polars.
        return table_rows(pa.RecordBatchReader.from_stream(source))
    if isinstance(source, list | tuple) and source:
        if all(isinstance(item, os.PathLike) for item in source):
            return _rows_of_files([file for item in source for file in files_of(item)], column)
        first = source[0]
        if isinstance(first, str) and first.lower().endswith((*KINDS, ".gz", ".zst")) and os.path.isfile(first):
            warn(f"Strings in a list are prompts, but {first!r} is also a file. To read files, give Path objects.")
    from_table = hasattr(source, "features")  # A `datasets.Dataset`.
    rows = (table_row(_plain(row)) if from_table else _plain(row) for row in source)
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _plain(row: Any) -> Any:
    """Lists in place of the tuples and arrays that rows made in Python may hold."""
    if not isinstance(row, Mapping):
        return row
    return {key: _as_list(value) for key, value in row.items()}


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _rows_of_files(files: list[Path], column: str | None) -> Iterator[Row]:
    for file in files:
        check_whole(file)
    return ((f"{file}, {place}", row) for file in files for place, row in read_rows(file, column))


def files_of(source: PathLike) -> list[Path]:
    name = os.fspath(source)
    if name.startswith("hf:"):
        name = _download(re.sub("^hf:/+", "hf://", name))  # A Path has dropped one slash.
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _shards_in(path)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=_by_number)
    files = [file for match in matches for file in ([match] if match.is_file() else _shards_in(match))]
    files = _data_among(files)
    require(files, f"There is no prompt file {source}. Give a file, a folder, a pattern, a set's name, or a list.")
    return list(dict.fromkeys(files))


def _by_number(path: Path) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", path.as_posix()))]


def _data_among(files: list[Path]) -> list[Path]:
    candidates = [file for file in files if not _NOT_DATA.fullmatch(file.name)]
    if others := [file.name for file in candidates if kind_of(file) not in KINDS]:
        warn(f"{len(others)} files are not read, since their kinds are unknown: {', '.join(others[:5])}.", once=True)
    return [file for file in candidates if kind_of(file) in KINDS]


def _shards_in(folder: Path) -> list[Path]:
    require(not (folder / "corpus.json").exists(), f"{folder} is a corpus, not prompts. Give it to `jspec train`.")
    inside = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    found = _data_among([file for file in inside if not any(part[0] in "._" for part in file.parts)])
    require(found, f"{folder} holds no data files ({', '.join(KINDS)}).")
    splits = sorted({split for file in found for split in _SPLIT.findall(file.as_posix().lower())[:1]})
    if len(splits) > 1:
        raise JspecError(
            f"{folder} holds the splits {', '.join(splits)}. Choose with a pattern, as in '{folder}/**/{splits[-1]}*'."
        )
    return [folder / file for file in sorted(found, key=_by_number)]


def _download(name: str) -> str:
    """The path or pattern, in the Hugging Face cache, of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""
    if not (parts := _HUB_PATH.fullmatch(name)):
        raise JspecError(f"{name} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    repo, revision, inside = parts[1], parts[2] and unquote(parts[2]), (parts[3] or "").strip("/")
    patterns = [inside, f"{inside}/*", inside.replace("**/", "")] if inside else None
    try:
        folder = huggingface_hub.snapshot_download(
            repo, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except Exception as error:  # The client, and the HTTP library under it, raise many unrelated types.
        raise JspecError(
            f"Cannot download {name} ({cause_of(error)}). Check the name and the connection, and run `hf auth login` "
            "if it is gated. Or fetch it on another machine, and give its path."
        ) from None
    return os.path.join(folder, inside)
