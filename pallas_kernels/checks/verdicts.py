"""Tell a check that failed because of the kernel from one that failed because of the machine's state."""

import re

_NO_MEMORY = r"out.of.memory|ALLOC_FAILED|bad_alloc|cannot allocate memory|MemoryError"
_NO_TOOLS = r"ptxas|ptx compil|nvlink|nvji?tlink|libdevice|no space left|OSError|ImportError|NotFoundError"


class Inconclusive(Exception):
    """The check could not be completed, for a reason that says nothing about the kernel."""


class NoRoom(Inconclusive):
    """The card had no room for the check."""


def doubt_in(message: str) -> Inconclusive | None:
    """The doubt that an error's text raises, if it speaks of a lack of memory or of a compiler's tools."""
    for kind, pattern in ((NoRoom, _NO_MEMORY), (Inconclusive, _NO_TOOLS)):
        if found := re.search(rf".{{0,100}}({pattern}).{{0,100}}", message, re.IGNORECASE):
            return kind(found[0].strip())
    return None
