"""Config dataclasses from plain values, such as a TOML table, with keys and types checked."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from jspec.common.errors import JspecError, require, unknown

T = TypeVar("T")


def from_mapping(cls: type[T], values: Mapping[str, Any], what: str) -> T:
    hints = typing.get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    checked = {}
    for key, value in values.items():
        if key not in fields:
            raise unknown(what, key, fields)
        try:
            checked[key] = _convert(value, hints[key], what)
        except TypeError:
            expected = hints[key].__name__ if isinstance(hints[key], type) else str(hints[key]).replace("typing.", "")
            raise JspecError(f"The {what} {key!r} must be {expected}, not {value!r}.") from None
    for name, field in fields.items():
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(has_default or name in checked, f"The {what} {name!r} is required.")
    return cls(**checked)


def _convert(value: Any, hint: Any, what: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return _convert(value, option, what)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin in (tuple, list):
        if isinstance(value, list | tuple):
            return origin(_convert(item, arguments[0], what) for item in value)
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return from_mapping(hint, value, what)
    elif isinstance(value, bool) and hint in (int, float):
        pass
    elif (hint is float and isinstance(value, int)) or (hint in (str, Path) and isinstance(value, str | Path)):
        return hint(value)
    elif hint is Any or isinstance(value, origin or hint):
        return value
    raise TypeError
