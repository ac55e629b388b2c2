"""Progress and notices, on standard error."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Markup is off, so users' text stays text.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 20
_warned: set[str] = set()


def printable(text: str) -> str:
    """`text` with the control characters that could steer a terminal made visible."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    _console.print(printable(message))


def warn(message: str, once: bool = False) -> None:
    if not once or message not in _warned:
        say(f"Warning: {message}")
    if once:
        _warned.add(message)


@contextlib.contextmanager
def announced(work: str, quiet: bool = False) -> Iterator[None]:
    """Say that some long `work` begins, and that it is done."""
    started = time.monotonic()
    if not quiet:
        say(f"{work}...")
    yield
    if not quiet:
        say(f"Done in {time.monotonic() - started:.0f} s.")


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`: a bar on a terminal, and a line now and then in a log."""
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    note_column = TextColumn("{task.description}", markup=False)
    with Progress(*columns, note_column, console=_console, transient=True, disable=not _console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)
        first: tuple[float, int] | None = None  # The pace is taken from here, since what came before held compiling.
        last_line = 0.0

        def update(completed: int, note: str = "") -> None:
            nonlocal first, last_line
            bar.update(task, completed=completed, description=note)
            now = time.monotonic()
            if first is None:
                first, last_line = (now, completed), now
            if bar.disable and now - last_line > _SECONDS_BETWEEN_LINES and first[1] < completed < total:
                left = round((now - first[0]) * (total - completed) / (completed - first[1]))
                say(f"{label}: {completed}/{total}, about {left // 60}:{left % 60:02} left. {note}".strip())
                last_line = now

        yield update
