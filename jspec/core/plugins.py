"""Methods by name: built-in ones, and a user's `module:attr` or `path/file.py:attr`."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from jspec.common.errors import JspecError, require, unknown
from jspec.common.options import Option, flat_fields, from_flat
from jspec.storage.identity import digest, options_of


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The config of a method that has none."""


@dataclasses.dataclass(frozen=True)
class Factory:
    """A class or function that builds a method. A parameter named `config` holds its options."""

    name: str
    build: Callable[..., Any]

    @property
    def _function(self) -> Callable[..., Any]:
        # The signature of a class itself may be that of its metaclass, as with Flax modules.
        return self.build.__init__ if inspect.isclass(self.build) else self.build

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self._function).parameters.items())[inspect.isclass(self.build) :])

    @property
    def config_type(self) -> Any:
        if "config" not in self._parameters:
            return NoOptions
        hint = typing.get_type_hints(self._function).get("config")
        kinds = [kind for kind in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(kind)]
        require(kinds, f"The `config` parameter of {self.name} must be annotated with a dataclass.")
        return kinds[0]

    @property
    def options(self) -> Mapping[str, Option]:
        return flat_fields(self.config_type)

    def config(self, options: Mapping[str, Any] | None) -> Any:
        return from_flat(self.config_type, options or {}, f"option of {self.name}")

    def values(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        """The value of every option, given or not."""
        return options_of(self.config(options))

    def __call__(self, options: Mapping[str, Any] | None = None, **context: Any) -> Any:
        """Build the method, passing on whichever of `config` and `context` it names."""
        offered = {"config": self.config(options), **context}
        parameters = self._parameters
        for name, parameter in parameters.items():
            required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            require(name in offered or not required, f"{self.name} takes {name!r}, but may only take {list(offered)}.")
        return self.build(**{name: value for name, value in offered.items() if name in parameters})


def find(kind: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Factory:
    if name in built_in:
        return Factory(name, built_in[name])
    if ":" not in name:
        raise unknown(kind, name, [*built_in, "module:attr"])
    location, attribute = name.rsplit(":", 1)
    module = _import(location)
    if not callable(getattr(module, attribute, None)):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown(f"class or function in {location}", attribute, public)
    return Factory(name, getattr(module, attribute))


def _import(location: str) -> ModuleType:
    if location.endswith(".py"):
        path = Path(location).resolve()
        require(path.is_file(), f"There is no file {location}.")
        return _import_file(path, path.read_bytes())
    if os.getcwd() not in sys.path:  # As `python -m` would have it.
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(location)
    except ModuleNotFoundError as error:
        raise JspecError(f"Cannot import {location}: {error}. For a file, write path/file.py:attr.") from None


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    # Compiled from the bytes at hand: Python's bytecode cache can miss a quick edit.
    module = ModuleType(f"{path.stem}_{digest([str(path), source.hex()])}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module
