"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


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
