"""Options that are grouped in the code, and flat in flags, experiment files and manifests."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from jspec.common.errors import unknown
from jspec.common.schema import from_mapping

T = TypeVar("T")


def group(cls: type | None = None) -> Any:
    """A field that is a dataclass of options, whose names stand beside their holder's. `cls` makes its default."""
    return dataclasses.field(default_factory=cls or dataclasses.MISSING, metadata={"group": True})


def groups_of(cls: Any) -> dict[str, type]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.metadata.get("group")}


def flat_fields(cls: Any) -> dict[str, tuple[Any, Any]]:
    """The type and the default of every option, in whichever group."""
    hints, groups = typing.get_type_hints(cls), groups_of(cls)
    found: dict[str, tuple[Any, Any]] = {}
    for field in dataclasses.fields(cls):
        found |= (
            flat_fields(groups[field.name])
            if field.name in groups
            else {field.name: (hints[field.name], field.default)}
        )
    return found


def to_flat(options: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        found |= to_flat(value) if field.metadata.get("group") else {field.name: value}
    return found


def from_flat(cls: type[T], values: Mapping[str, Any], what: str = "option") -> T:
    """Names and types are checked."""
    known, own = flat_fields(cls), dict(values)
    for name in values.keys() - known:
        raise unknown(what, name, known)
    for name, inner in groups_of(cls).items():
        own[name] = from_flat(inner, {key: own.pop(key) for key in flat_fields(inner) if key in own}, what)
    return from_mapping(cls, own, what)


def changed(options: T, **values: Any) -> T:
    """A copy with some options replaced, by their flat names."""
    return from_flat(type(options), to_flat(options) | values)
