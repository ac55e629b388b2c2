"""Speculative decoding research in JAX. The names here are the public API; docs/api.md describes them."""

import importlib.util
from typing import TYPE_CHECKING, Any

from jspec.common import memory as _memory

if TYPE_CHECKING:
    from jspec.api import *  # noqa: F403

__version__ = "0.1.0"

_memory.allow_whole_card()


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `jspec --help` need not wait for JAX.
    if name == "__all__" or (not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}") is None):
        _memory.allow_whole_card()  # Again, to give way to a limit that was set after the import.
        api = importlib.import_module("jspec.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'jspec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
