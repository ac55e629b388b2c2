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
    time_left, note_column = TimeRemainingColumn(compact=True), TextColumn("{task.description}", markup=False)
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), time_left, note_column
    is_log = not _console.is_terminal
    # rich takes the pace from the first update on, so compiling does not count.
    with Progress(*columns, console=_console, transient=True, disable=is_log, speed_estimate_period=3600) as bar:
        bar.add_task("", total=total, completed=done)
        task, last_line = bar.tasks[0], bar.get_time()

        def update(completed: int, note: str = "") -> None:
            nonlocal last_line
            bar.update(task.id, completed=completed, description=note)
            if is_log and bar.get_time() - last_line > _SECONDS_BETWEEN_LINES and task.time_remaining:
                say(f"{label}: {completed}/{total}, about {time_left.render(task)} left. {note}".strip())
                last_line = bar.get_time()

        yield update
