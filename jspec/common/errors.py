"""The error for mistakes that a user can put right."""

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator

from jspec.common.memory import device_memory, memory_advice, readable_size


class JspecError(ValueError):
    """Bad input. The message names the cause and the way out; commands print it and exit with 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise JspecError(message)


def unknown(what: str, name: str, known: Iterable[str]) -> JspecError:
    """An error for a name that is not one of `known`, with the likeliest correction."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices) or '(there are none)'}."
    return JspecError(f"Unknown {what} {name!r}. {hint}")


@contextlib.contextmanager
def out_of_memory(doing: str, way_out: str) -> Iterator[None]:
    """Turn a failed allocation in a block, or in a decorated function, into an error that names what to lower."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either, depending on where the allocation fails.
        if isinstance(error, JspecError) or "out of memory" not in str(error).lower():
            raise
        size = _bytes_asked_for(str(error))
        needed = f"It needed {readable_size(size)} more, in one piece." if size else ""
        parts = f"The device ran out of memory while {doing}.", way_out, needed, memory_advice()
        raise JspecError(" ".join(filter(None, parts))) from error


def _bytes_asked_for(message: str) -> float | None:
    """XLA writes "allocate 9.99GiB" or "allocating 1024 bytes"."""
    found = re.search(r"allocat\w+ (?:request for )?(\d+(?:\.\d+)?) ?(?:([KMGTPE])iB|B|bytes)", message)
    return float(found[1]) * 1024 ** " KMGTPE".index(found[2] or " ") if found else None


def require_memory(size: float, what: str, way_out: str) -> None:
    """Refuse at once to put `size` more bytes on each device, if they cannot fit. A CPU is not checked."""
    if (memory := device_memory()) and size > memory[1] - memory[0]:
        raise JspecError(f"{what} needs {readable_size(size)} on each device. {way_out} {memory_advice()}")


def full_disk_behind(error: BaseException) -> str | None:
    """The system's words for a full disk or quota, if that led to `error`. Libraries wrap it, or keep only its text."""
    reasons = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if reason := next((reason for reason in reasons if reason in str(cause)), None):
            path = getattr(cause, "filename", None)
            return f"{reason}, for {path}" if path else reason
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None
