"""Reading and writing files so that a crash, or a second process, loses nothing."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from jspec.common.console import say
from jspec.common.errors import JspecError, require
from jspec.common.memory import readable_size

PathLike = str | os.PathLike[str]
LOCK_NAME = ".lock"


@dataclass(frozen=True)
class Format:
    """The newest version of a kind of header. `steps[n]` changes a header of version n, in place, to version n + 1."""

    version: int
    steps: Mapping[int, Callable[[dict[str, Any]], None]] = field(default_factory=dict)

    def header(self, **values: Any) -> dict[str, Any]:
        return {"format_version": self.version, **values}

    def upgrade(self, header: dict[str, Any], path: Path) -> None:
        """It stops at a version that has no step, whose reader then has more to do than change the header."""
        found = header.get("format_version")
        if not isinstance(found, int):
            raise JspecError(f"{path} has no format_version, so jspec did not write it.")
        newest = self.version
        require(found <= newest, f"{path} has format {found}, and this jspec reads up to {newest}. Upgrade jspec.")
        while step := self.steps.get(header["format_version"]):
            step(header)
            header["format_version"] += 1


class WriteError(JspecError, OSError):
    """A file could not be written."""


@contextlib.contextmanager
def writing(path: Path, kept: str) -> Iterator[None]:
    """Turn a failed write into an error that names the file, and what was `kept`."""
    try:
        yield
    except OSError as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        raise WriteError(
            f"Cannot write {path}: {getattr(cause, 'strerror', None) or cause}. {kept}, and what was finished before "
            "is kept. Make room or choose another folder, and run the command again."
        ) from cause


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{os.getpid()}.tmp.{path.name}")
    with writing(path, "Its earlier contents are intact" if path.is_file() else "No part of it was left behind"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def append_line(path: Path, row: Any) -> None:
    with writing(path, "Its earlier rows are intact"), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def read_json(path: Path, kind: Format | None = None) -> dict[str, Any]:
    """A JSON object. With `kind`, one of jspec's own headers, which is brought up to date in memory."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise JspecError(f"{path.parent} has no {path.name}.") from None
    except OSError as error:
        raise JspecError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise JspecError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise JspecError(f"{path} is nested too deeply to read.") from None
    require(isinstance(value, dict), f"{path} must hold a JSON object.")
    if kind is not None:
        kind.upgrade(value, path)
    return value


def read_lines(path: Path, skip_damaged: bool = False) -> Iterator[Any]:
    """The rows of a JSON Lines file that jspec wrote, less a last row that a crash cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    yield json.loads(line)
            except (ValueError, RecursionError) as error:
                require(skip_damaged or not line.endswith(b"\n"), f"{path}, line {number} is damaged: {error}.")


def resume_lines(path: Path) -> list[Any]:
    """As `read_lines`, and leave the file ready to be appended to."""
    rows = list(read_lines(path))
    write_lines(path, rows)
    return rows


@contextlib.contextmanager
def locked(folder: Path, wait: bool = False, quiet: bool = False, name: str = LOCK_NAME) -> Iterator[None]:
    """Hold a folder for this process. The system drops the lock when a process dies."""
    require(not folder.is_file(), f"{folder} is a file, but a folder is needed.")
    if is_read_only(folder):  # This process can harm nothing there, and may still use what is finished.
        yield
        return
    with writing(folder, "Nothing in it was changed"):
        folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / name, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        require(wait, f"Another jspec process is using {folder}. Wait for it, or choose another folder.")
        if not quiet:
            say(f"Waiting for another jspec process, which is using {folder}.")
        lock.acquire(timeout=-1)
    try:
        yield
    finally:
        lock.release()


def is_read_only(folder: Path) -> bool:
    return folder.is_dir() and not os.access(folder, os.W_OK)


def require_space(folder: Path, size: int, what: str, way_out: str) -> None:
    free = shutil.disk_usage(folder).free
    require(size < free, f"{what} needs {readable_size(size)}, but {folder} has {readable_size(free)} free. {way_out}")


def cache_home() -> Path:
    """Where jspec keeps what it can make again: recordings, downloads and compiled programs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jspec"
    return Path(os.environ.get("JSPEC_CACHE") or default)
