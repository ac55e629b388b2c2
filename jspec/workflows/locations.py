"""Find the files that options name, when those come from an experiment file or a manifest."""

import glob
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jspec.build import drafter_names
from jspec.common.options import Option
from jspec.data.named_sets import is_set_name
from jspec.data.speed_bench import is_speed_bench, with_path_found
from jspec.heads.shipped import is_shipped_name
from jspec.storage.identity import DATA_OPTIONS

Finder = Callable[[str], str]  # From a path as it was written to the path to use.
_HAS_A_CONFIG = ("target", "draft", "init")  # Options that name a model or a head.


def located(value: Any, option: Option, find: Finder) -> Any:
    """The value of `option`, with each path in it found. A built-in name is never a path: for that, write ./NAME."""
    if option.name.endswith("prompts") and is_speed_bench(value):
        return with_path_found(value, find)
    if not isinstance(value, str) or "://" in value or _is_built_in(value, option.name):
        return value
    if option.name == "drafter":
        return "+".join(_with_file_found(name, find) for name in drafter_names(value))
    if not (option.is_location or option.name in DATA_OPTIONS):
        return _with_file_found(value, find)
    found = find(value)
    # Results are often named after their model, so the end of a Hugging Face name may match a folder of them.
    is_namesake = Path(found).is_dir() and not (found.endswith(str(Path(value))) or Path(found, "config.json").exists())
    return value if option.name in _HAS_A_CONFIG and is_namesake else found


def _is_built_in(value: str, option: str) -> bool:
    if option in ("draft", "init"):
        return value == "own" or is_shipped_name(value)
    if option.endswith("prompts"):
        return is_set_name(value)
    return (option, value) in (("chat_template", "none"), ("hidden_states", "transformers"))


def _with_file_found(name: str, find: Finder) -> str:
    file, _, attribute = name.rpartition(":")
    return f"{find(file)}:{attribute}" if file.endswith(".py") and attribute.isidentifier() else name


def beside(folder: Path, path: str) -> str:
    """`path` in `folder` if it is there, or else as it stands."""
    return str(folder / path) if folder != Path() and _is_in(folder, path) else path


def moved_with(run: Path, path: str) -> str:
    """`path` if it is there. If not, the longest end of it that is in a folder which holds `run`, as after a move."""
    if _is_in(Path(), os.path.expanduser(path)):
        return path
    parts = Path(path).parts
    ends = [str(Path(*parts[start:])) for start in range(len(parts)) if "*" not in parts[start]]
    folders = [folder for folder in run.resolve().parents if not _is_shared(folder)]
    return next((str(folder / end) for end in ends for folder in folders if _is_in(folder, end)), path)


def _is_in(folder: Path, pattern: str) -> bool:
    return (folder / pattern).exists() or any(glob.iglob(pattern, root_dir=folder, recursive=True))


def _is_shared(folder: Path) -> bool:
    """Anyone can put a file in a sticky folder such as /tmp, and a method's file runs before its hash is compared."""
    return folder.exists() and bool(folder.stat().st_mode & stat.S_ISVTX)
