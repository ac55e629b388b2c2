"""Records of options: frozen dataclasses, which may have others as their parts.

Flags, experiment files and manifests name each option once, with no regard to the part that holds it. `from_flat` and
`to_flat` go between that form and a record, so declaring a field is all that it takes to add an option to them.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from jspec.common.errors import JspecError, require, unknown

T = TypeVar("T")

Location = Annotated[str, "location"]
"""The type of an option that may name a file or a folder. It is also looked for beside the file that gave it."""


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of the dataclass `record`. Its `default` is `dataclasses.MISSING` if it must be given."""

    record: type
    name: str
    hint: Any
    default: Any

    @property
    def is_location(self) -> bool:
        return Location in (self.hint, *typing.get_args(self.hint))


@dataclasses.dataclass(frozen=True)
class _Part:
    """A record inside another. `options` are those that it offers, under the names that they have outside it."""

    record: type
    options: Mapping[str, Option]
    defaults: Mapping[str, Any]
    is_optional: bool = False

    def build(self, values: Mapping[str, Any], what: str) -> Any:
        given = {name: values[name] for name in self.options if name in values}
        if self.is_optional and given.get(first := next(iter(self.options))) is None:
            others = [name for name, value in given.items() if value is not None]
            require(not others, f"{', '.join(others)} can be given only with {first}.")
            return None
        own = {self.options[name].name: value for name, value in given.items()}
        return from_flat(self.record, {**self.defaults, **own}, what)


def group(cls: type, *only: str, **defaults: Any) -> Any:
    """A field that holds a record. It offers all of that record's options or `only` these, with other `defaults`."""
    offered = {name: flat_fields(cls)[name] for name in only or flat_fields(cls)}
    for name in offered.keys() & defaults.keys():
        offered[name] = dataclasses.replace(offered[name], default=defaults[name])
    factory = functools.partial(cls, **defaults)
    return dataclasses.field(default_factory=factory, metadata={"part": _Part(cls, offered, defaults)})


def optional_group(cls: type, **names: str) -> Any:
    """A field that holds a record if that record's first option is given, and else None. `names` renames options."""
    first, *others = flat_fields(cls).values()
    first = dataclasses.replace(first, hint=first.hint | None, default=None)
    offered = {names.get(option.name, option.name): option for option in (first, *others)}
    return dataclasses.field(default=None, metadata={"part": _Part(cls, offered, {}, is_optional=True)})


@functools.cache
def flat_fields(cls: Any) -> Mapping[str, Option]:
    """Every option that a record offers, by name."""
    hints = typing.get_type_hints(cls, include_extras=True)
    found: dict[str, Option] = {}
    for field in dataclasses.fields(cls):
        if part := field.metadata.get("part"):
            found |= part.options
        elif field.init:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            found[field.name] = Option(cls, field.name, hints[field.name], default)
    return found


def from_flat(cls: type[T], values: Mapping[str, Any], what: str = "option") -> T:
    """A record from plain values, whose names and types are checked. `what` is what messages call one."""
    known = flat_fields(cls)  # type: ignore[arg-type]
    for name in values:
        if name not in known:
            raise unknown(what, name, known)
    arguments = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if part := field.metadata.get("part"):
            arguments[field.name] = part.build(values, what)
        elif field.name in values:
            arguments[field.name] = _checked(values[field.name], known[field.name], what)
        elif field.init:
            require(known[field.name].default is not dataclasses.MISSING, f"The {what} {field.name!r} is required.")
    return cls(**arguments)


def to_flat(record: Any) -> dict[str, Any]:
    """The value of every option that a record offers."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if part := field.metadata.get("part"):
            inside = to_flat(value) if value else {}
            found |= {name: inside.get(option.name) for name, option in part.options.items()}
        else:
            found[field.name] = value
    return found


def changed(record: T, **values: Any) -> T:
    """A copy with some options replaced, in whichever part they are."""
    return from_flat(type(record), to_flat(record) | values)


def _checked(value: Any, option: Option, what: str) -> Any:
    try:
        return _convert(value, option.hint, what)
    except TypeError:
        hint = typing.get_type_hints(option.record)[option.name]  # Without its annotations.
        expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
        raise JspecError(f"The {what} {option.name!r} must be {expected}, not {value!r}.") from None


def _convert(value: Any, hint: Any, what: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _convert(value, arguments[0], what)
    if origin in (typing.Union, types.UnionType):
        for choice in arguments:
            try:
                return _convert(value, choice, what)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin in (tuple, list):
        if isinstance(value, list | tuple):
            return origin(_convert(item, arguments[0], what) for item in value)
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return from_flat(hint, value, what)
    elif isinstance(value, bool) and hint in (int, float):
        pass
    elif (hint is float and isinstance(value, int)) or (hint in (str, Path) and isinstance(value, str | Path)):
        return hint(value)
    elif hint is Any or isinstance(value, origin or hint):
        return value
    raise TypeError
