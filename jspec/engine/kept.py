"""Traced programs that outlive the process, so that a short command on a CPU need not trace them again.

JAX finds a compiled program by what it has traced, and tracing is a quarter of `jspec generate`'s time. These are
found by all that tracing reads: jspec's source, the libraries, JAX's settings, and the arguments less their values.
A user's code can read anything, so a program that has any is not kept.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import os
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax

import pallas_kernels
from jspec.common.errors import JspecError
from jspec.common.pytrees import Notes
from jspec.models.origin import Origin
from jspec.storage.files import atomic, cache_home
from pallas_kernels import native
from pallas_kernels.common import on_cpu

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes")
_KNOWN_CODE = (*_LIBRARIES, "jspec", "pallas_kernels", "builtins", "copyreg")
MOST_KEPT = 256  # Of up to a megabyte each.
_in_use: ContextVar[dict[Any, Any] | None] = ContextVar("programs_in_use", default=None)


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Only for a command, since a library's user may have patched jspec's functions."""
    token = _in_use.set({} if on_cpu() else None)
    try:
        yield
    finally:
        _in_use.reset(token)


class Kept:
    """`jax.jit`, whose traces are kept inside `keeping_programs`. It donates one argument."""

    def __init__(
        self, function: Callable[..., Any], donate_argnames: str, static_argnames: tuple[str, ...] = (), **options: Any
    ):
        self._jitted = jax.jit(function, static_argnames=static_argnames, donate_argnames=donate_argnames, **options)
        self._function, self._signature = function, inspect.signature(function)
        self._static, self._donated = static_argnames, donate_argnames

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if (in_use := _in_use.get()) is not None:
            inputs = self._signature.bind(*arguments, **named).arguments
            fixed = tuple((name, inputs.pop(name)) for name in self._static)
            arrays, structure = jax.tree.flatten((inputs.pop(self._donated), inputs))
            form = self._function.__name__, fixed, structure, tuple(map(_type_of, arrays))
            if form not in in_use:
                in_use[form] = (name := _name_of(form)) and self._program(name, dict(fixed), structure, arrays)
            if in_use[form]:
                return in_use[form](arrays)
        return self._jitted(*arguments, **named)

    def _program(self, name: str, fixed: dict[str, Any], structure: Any, arrays: list[Any]) -> Callable[..., Any]:
        path = cache_home() / "traces" / name
        try:
            exported, results = pickle.loads(path.read_bytes())
        except Exception:  # It is missing, or damaged in any way.
            exported, results = self._trace(fixed, structure, arrays)
            _write(path, pickle.dumps((exported, results)))
        run = jax.jit(exported.call, donate_argnums=range(structure.children()[0].num_leaves))
        return lambda arrays: results.unflatten(run(*arrays))

    def _trace(self, fixed: dict[str, Any], structure: Any, arrays: list[Any]) -> tuple[jax.export.Exported, Any]:
        """A program from arrays to arrays, and the structure of its results."""
        results = []

        def on_arrays(*arrays: Any) -> list[Any]:
            donated, others = structure.unflatten(arrays)
            leaves, found = jax.tree.flatten(self._function(**{self._donated: donated}, **others, **fixed))
            results.append(found)
            return leaves

        own_calls = [jax.export.DisabledSafetyCheck.custom_call(native.TARGET)]
        exported = jax.export.export(jax.jit(on_arrays), disabled_checks=own_calls)(*arrays)
        return dataclasses.replace(exported, _get_vjp=None), results[0]


def _type_of(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, getattr(array, "weak_type", False)


def _write(path: Path, trace: bytes) -> None:
    with contextlib.suppress(JspecError, OSError):  # A cache that cannot be written costs only time.
        with atomic(path) as temporary:
            temporary.write_bytes(trace)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MOST_KEPT]:
            old.unlink()


def _name_of(form: Any) -> str | None:
    hashed = hashlib.sha256(repr((_sources(), sorted(jax.config.values.items()), native.available())).encode())
    pickler = _Describer(SimpleNamespace(write=hashed.update))
    pickler.fast = True  # Equal values then give equal bytes, whether or not they are one object.
    try:
        pickler.dump(form)
    except (pickle.PicklingError, TypeError):
        return None
    return hashed.hexdigest()


class _Describer(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Notes | Origin):  # No program reads these.
            return ""
        if isinstance(value, jax.sharding.Mesh):
            raise pickle.PicklingError("Only a program for one device is kept.")
        if not (callable(value) and hasattr(value, "__qualname__")):
            return None
        name = f"{getattr(value, '__module__', None)}.{value.__qualname__}"
        if name.partition(".")[0] not in _KNOWN_CODE or "<" in name or inspect.ismethod(value):
            raise pickle.PicklingError(f"{name} is a user's, or may hold values that its name does not show.")
        return name


@cache
def _sources() -> Any:
    tops = Path(__file__).parents[1], Path(pallas_kernels.__file__).parent
    files = sorted(path for top in tops for path in top.rglob("*.py"))
    source = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return source, list(map(metadata.version, _LIBRARIES))
