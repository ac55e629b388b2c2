"""The built-in verifiers, by name."""

from collections.abc import Callable
from typing import Any

from jspec.verifiers.block import Block
from jspec.verifiers.match import Match
from jspec.verifiers.rejection import Rejection
from jspec.verifiers.relaxed import Relaxed
from jspec.verifiers.typical import Typical

VERIFIERS: dict[str, Callable[..., Any]] = {
    "match": Match,
    "rejection": Rejection,
    "block": Block,
    "typical": Typical,
    "relaxed": Relaxed,
}
