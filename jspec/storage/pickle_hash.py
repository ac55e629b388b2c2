"""A hash of a library's object, such as a regex or a sparse matrix, by way of its pickle. Nothing is unpickled."""

import hashlib
import inspect
import io
import logging
import pickle
import threading
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import jax

from jspec.storage.identity import digest

# These say where or when something happens, and not what is computed.
_RESOURCES = (
    io.IOBase, logging.Logger, weakref.ref, type(threading.Lock()), type(threading.RLock()), threading.Thread,
    jax.Device, jax.sharding.Mesh,
)  # fmt: skip


def pickle_hash(value: Any, describe: Callable[[Any], Any]) -> str | None:
    """None if it cannot be pickled. `describe` gives plain values for the code and the JAX arrays inside it."""
    hashed = hashlib.sha256()
    try:
        _Pickler(hashed.update, describe).dump(value)
    except Exception:  # An object's own __reduce__ may raise anything.
        return None
    return hashed.hexdigest()[:16]


class _Pickler(pickle.Pickler):
    def __init__(self, write: Callable[[Any], None], describe: Callable[[Any], Any]):
        super().__init__(SimpleNamespace(write=write), protocol=4)
        self._describe = describe

    def persistent_id(self, value: Any) -> str | None:
        """What stands in for a value whose pickle is missing, incomplete, or different in each process."""
        if isinstance(value, _RESOURCES):
            return type(value).__name__
        if isinstance(value, set | frozenset):
            hashes = [pickle_hash(item, self._describe) for item in value]
            return None if None in hashes else digest(sorted(map(str, hashes)))
        if isinstance(value, type | ModuleType | jax.Array) or inspect.isfunction(value) or _is_wrapper(value):
            return digest(self._describe(value))
        return None


def _is_wrapper(value: Any) -> bool:
    return callable(value) and hasattr(value, "__wrapped__")
