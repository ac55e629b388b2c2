"""Weights, and a user's objects and code, as the plain values of an identity."""

import dataclasses
import dis
import enum
import functools
import importlib.util
import inspect
import sys
import sysconfig
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jspec.common.console import warn
from jspec.common.pytrees import Notes
from jspec.storage.identity import digest, options_of
from jspec.storage.pickle_hash import pickle_hash

_OWN_PACKAGES = ("jspec", "pallas_kernels")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
_MOST_LISTED = 16  # A longer collection is hashed, to keep manifests readable.


@jax.jit
def checksum(array: jax.Array) -> jax.Array:
    """Of every value, summed where the array lies. Stored heads and results hold these, so it must never change."""
    widened = array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
    bits = lax.bitcast_convert_type(widened, jnp.uint32)
    place = jnp.arange(array.size, dtype=jnp.uint32).reshape(array.shape)
    mixed = (bits ^ (bits >> 16) ^ place * jnp.uint32(0x9E3779B1)) * jnp.uint32(0x85EBCA6B)
    return (mixed ^ (mixed >> 13)).sum(dtype=jnp.uint32)


def fingerprint(value: Any) -> dict[str, Any]:
    """The `state` of an object, and a hash of all the user's `code` that it can reach, or None if there is none.

    `state` names a library's object only by its class. If there are any, `library_objects` has their hashes.
    """
    return _Walk().fingerprint(value)


def source_digest(definition: Any) -> str | None:
    """A hash of the file that defines a user's class or function. None for jspec's own."""
    return None if _package(definition) in _OWN_PACKAGES else _file_digest(_file(definition))


def own_parts(module: nnx.Module, without: Collection[str]) -> dict[str, str] | None:
    """The user's code in a module, and the attributes of its parts other than weights. None if it is all jspec's."""
    walk, parts = _Walk(_package(type(module))), {}
    for path, part in nnx.iter_modules(module):
        is_built_in = _package(type(part)) in _OWN_PACKAGES
        attributes = {
            name: value
            for name, value in vars(part).items()
            if not (name in without or name.startswith("_pytree__") or isinstance(value, nnx.Module | nnx.Variable))
            and (not is_built_in or (inspect.isfunction(value) and walk.is_users(value)))
        }
        if attributes or not is_built_in:
            parts[".".join(map(str, path))] = [type(part), attributes]
    found = walk.fingerprint(parts)
    code = found.pop("code")
    return {"code": code, "attributes": digest(found)} if code else None


class _Walk:
    """An object with its own `describe` is asked. Of any other of the user's, every attribute counts."""

    def __init__(self, *users_packages: str, inside: Collection[int] = ()) -> None:
        self.code: set[str] = set()
        self._library_objects: dict[str, list[str]] = {}  # Their hashes, by class.
        self._open = set(inside)  # The objects on the way here, since they may refer to each other.
        self._seen_code: set[Any] = set()
        self._users_packages = set(users_packages)

    def fingerprint(self, value: Any) -> dict[str, Any]:
        state = self.plain(value)
        code = digest(sorted(self.code)) if self.code else None
        found = {"state": state, "code": code}
        hashes = {name: digest(each) for name, each in self._library_objects.items()}
        return found | {"library_objects": hashes} if hashes else found

    def plain(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float | np.generic | bytes | complex | Path | np.dtype | enum.Enum):
            return value if isinstance(value, float) and np.isfinite(value) else str(value)
        if isinstance(value, Notes) or id(value) in self._open:
            return None
        self._open.add(id(value))
        found = self._compound(value)
        self._open.remove(id(value))
        return found

    def _compound(self, value: Any) -> Any:
        if isinstance(value, nnx.Variable | np.ndarray | jax.Array):
            return self._array(value.get_value() if isinstance(value, nnx.Variable) else value)
        if isinstance(value, Mapping):
            return _short({str(key): self.plain(item) for key, item in value.items()})
        if isinstance(value, list | tuple | set | frozenset):
            before = {name: len(hashes) for name, hashes in self._library_objects.items()}
            items = [self.plain(item) for item in value]
            if isinstance(value, list | tuple):
                return _short(items)
            for name, hashes in self._library_objects.items():  # A set has another order in each process.
                hashes[before.get(name, 0) :] = sorted(hashes[before.get(name, 0) :])
            return _short(sorted(items, key=digest))
        if isinstance(value, functools.partial):
            return self.plain([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return self.plain([value.__func__, value.__self__])
        if isinstance(value, ModuleType):
            return value.__name__
        if inspect.isclass(value) or inspect.isfunction(value) or hasattr(value, "__wrapped__"):
            self._add_code(definition := inspect.unwrap(value))
            # A library's closure, such as an optax schedule, holds its options in its cells.
            if inspect.isfunction(definition) and definition.__closure__ and self._is_library(definition):
                self._add_library_object(definition.__name__, [cell.cell_contents for cell in definition.__closure__])
            return getattr(value, "__name__", None)
        return self._object(value)

    def _add_library_object(self, name: str, value: Any) -> None:
        # In another walk, so that code inside the object counts as part of the object.
        found = pickle_hash(value, lambda part: _Walk(inside=self._open).fingerprint(part))
        if found is None:
            warn(
                f"Your code holds a {name} that cannot be pickled, so jspec cannot tell whether it has changed, and "
                "will not reuse or resume this run. Hold its data in arrays, or give your drafter a `describe`.",
                once=True,
            )
        self._library_objects.setdefault(name, []).append(found or uuid.uuid4().hex)

    def _array(self, array: Any) -> Any:
        if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if not isinstance(array, np.ndarray | jax.Array):
            return self.plain(array)
        if array.dtype.kind in "OSUmM" or array.dtype.names:
            return self.plain(array.tolist())
        if array.dtype.kind == "c" or (array.dtype.kind in "iu" and array.itemsize == 8 and (array >> 32).any()):
            self._add_library_object("ndarray", np.asarray(array).tobytes())  # A checksum sees 32 bits of each value.
        return digest([array.shape, int(checksum(array))])

    def _object(self, value: Any) -> Any:
        cls = type(value)
        own = _package(cls) in _OWN_PACKAGES
        if not own and len(self._open) == 1:  # The method itself is the user's even if its package is installed.
            self._users_packages.add(_package(cls))
        self._add_code(cls)
        # A built-in `describe` knows nothing of what a user's subclass adds.
        describes = hasattr(cls, "describe") and (
            own or (hasattr(cls, "propose") and _package(cls.describe) not in _OWN_PACKAGES)
        )
        if describes:
            # A drafter's rule counts only if it was given one, in place of its class's default.
            rule = {"growth": vars(value).get("growth")} if hasattr(value, "growth") else {}
            return self._by_key({"class": cls.__name__, **value.describe(), **rule}, nested=own)
        if dataclasses.is_dataclass(cls) and own:
            return self._by_key(options_of(value), nested=True)
        if self._is_library(cls) and not isinstance(value, nnx.Module | SimpleNamespace):
            self._add_library_object(cls.__name__, value)
            return cls.__name__
        if self.is_users(cls) and inspect.isbuiltin(cls.__new__) and cls.__new__ is not object.__new__:
            self._add_library_object(cls.__name__, value)  # Written in C, it has state beside its attributes.
        slots = [name for base in cls.__mro__ for name in getattr(base, "__slots__", ()) if hasattr(value, name)]
        attributes = {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
        found = {
            name: self.plain(item) for name, item in attributes.items() if not name.startswith(("_pytree__", "__"))
        }
        return {"class": cls.__name__} | ({"attributes": digest(found)} if isinstance(value, nnx.Module) else found)

    def _by_key(self, values: Mapping[str, Any], nested: bool) -> dict[str, Any]:
        """Never shortened to a hash, so that a refusal can name the key that changed, and a new key changes nothing."""
        return {
            key: self._by_key(item, nested) if nested and isinstance(item, dict) else self.plain(item)
            for key, item in values.items()
        }

    def _is_library(self, definition: Any) -> bool:
        return _package(definition) not in _OWN_PACKAGES and not self.is_users(definition)

    def is_users(self, definition: Any) -> bool:
        package, path = _package(definition), _file(definition) or ""
        if package in _OWN_PACKAGES or (package in sys.stdlib_module_names and package != "__main__"):
            return False
        return package in self._users_packages or not _in_a_library(path)

    def _add_code(self, definition: Any) -> None:
        """Hash the files of a user's class or function, and follow the names that its code uses."""
        if id(definition) in self._seen_code or not self.is_users(definition):
            return
        self._seen_code.add(id(definition))
        self._add_file(_file(definition))
        if inspect.isclass(definition):
            for base in definition.__mro__[1:]:
                self._add_code(base)
            for name, member in vars(definition).items():
                member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                member = member.func if isinstance(member, functools.cached_property) else member
                if not name.startswith(("_abc_", "_pytree__", "_is_", "__")) or _is_written_in(member, definition):
                    self._add_value(name, member)
        elif inspect.isfunction(definition):
            self._add_function(definition)

    def _add_function(self, function: Any) -> None:
        blocks = list(_blocks(function.__code__))
        if function.__code__ not in _blocks_in_file(function.__code__.co_filename):
            # It is from a notebook, or its file was edited after it was imported.
            self.code.add(digest([_bytecode(block) for block in blocks]))
        names = {name for block in blocks for name in block.co_names}
        for name in sorted(names & function.__globals__.keys()):
            self._add_value(name, value := function.__globals__[name])
            if isinstance(value, ModuleType) and self.is_users(value):
                self._add_file(_file(value))
                for attribute in sorted(names & vars(value).keys()):
                    self._add_value(attribute, vars(value)[attribute])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_value(name, cell.cell_contents)
        self._add_value("defaults", [function.__defaults__, function.__kwdefaults__])
        for block in blocks:
            for imported in (one.argval for one in dis.get_instructions(block) if one.opname == "IMPORT_NAME"):
                self._add_file(_users_file(imported))

    def _add_value(self, name: str, value: Any) -> None:
        self.code.add(digest([name, self.plain(value)]))

    def _add_file(self, path: str | None) -> None:
        if found := _file_digest(path):
            self.code.add(found)


def _file_digest(path: str | None) -> str | None:
    return digest(Path(path).read_bytes().hex()) if path and Path(path).is_file() else None


def _short(collection: Any) -> Any:
    return collection if len(collection) <= _MOST_LISTED else digest(collection)


def _module_name(definition: Any) -> str:
    return definition.__name__ if isinstance(definition, ModuleType) else getattr(definition, "__module__", None) or ""


def _package(definition: Any) -> str:
    return _module_name(definition).partition(".")[0]


def _file(definition: Any) -> str | None:
    return getattr(sys.modules.get(_module_name(definition)), "__file__", None)


def _in_a_library(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _users_file(module: str) -> str | None:
    """The file of a module that a function imports, if it is the user's."""
    try:
        spec = None if module.partition(".")[0] in _OWN_PACKAGES else importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec and spec.origin and not _in_a_library(spec.origin) else None


def _is_written_in(method: Any, cls: type) -> bool:
    """Whether a special method is in the class's source. Those that a dataclass adds differ from Python to Python."""
    return inspect.isfunction(method) and method.__code__.co_qualname.startswith(f"{cls.__qualname__}.")


def _bytecode(block: CodeType) -> list[Any]:
    constants = [one for one in block.co_consts if not isinstance(one, CodeType)]
    texts = [sorted(map(repr, one)) if isinstance(one, frozenset) else repr(one) for one in constants]
    return [block.co_code.hex(), block.co_names, texts]


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _blocks_in_file(path: str) -> frozenset[CodeType]:
    return _blocks_in_source(Path(path).read_bytes()) if Path(path).is_file() else frozenset()


@functools.lru_cache(maxsize=16)
def _blocks_in_source(source: bytes) -> frozenset[CodeType]:
    try:
        return frozenset(_blocks(compile(source, "", "exec")))
    except SyntaxError:
        return frozenset()
