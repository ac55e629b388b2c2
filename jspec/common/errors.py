"""The error for mistakes that a user can put right."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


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
        raise JspecError(f"The device ran out of memory while {doing}. {way_out}") from error
