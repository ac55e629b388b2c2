"""Find the files that options name, when those come from an experiment file or a manifest."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jspec.build import drafter_names
from jspec.common.options import Option
from jspec.data.named_sets import is_set_name
from jspec.heads.shipped import is_shipped_name
from jspec.storage.identity import DATA_OPTIONS

Finder = Callable[[str], str]  # From a path as it was written to the path to use.


def located(value: Any, option: Option, find: Finder) -> Any:
    """The value of `option`, with each path in it found. A built-in name is never a path: for that, write ./NAME."""
    if not isinstance(value, str):
        return value
    if option.name == "drafter":
        return "+".join(_with_file_found(name, find) for name in drafter_names(value))
    is_name = value in ("none", "own", "transformers") or is_set_name(value) or is_shipped_name(value)
    if (option.is_location or option.name in DATA_OPTIONS) and not is_name:
        return find(value)
    return _with_file_found(value, find)


def _with_file_found(name: str, find: Finder) -> str:
    file, _, attribute = name.rpartition(":")
    return f"{find(file)}:{attribute}" if file.endswith(".py") else name


def beside(folder: Path, path: str) -> str:
    """`path` in `folder` if it is there, or else as it stands."""
    return str(folder / path) if folder != Path() and _is_in(folder, path) else path


def moved_with(run: Path, path: str) -> str:
    """`path` if it is there. If not, the longest end of it that is in a folder which holds `run`, as after a move."""
    if _is_in(Path(), path):
        return path
    parts = Path(path).parts
    ends = [str(Path(*parts[start:])) for start in range(len(parts)) if "*" not in parts[start]]
    folders = run.resolve().parents
    return next((str(folder / end) for end in ends for folder in folders if _is_in(folder, end)), path)


def _is_in(folder: Path, pattern: str) -> bool:
    return (folder / pattern).exists() or any(glob.iglob(pattern, root_dir=folder, recursive=True))
