"""The flags of a record of options. A method's own options are --drafter.NAME and the like."""

import argparse
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypedDict, TypeVar

import docstring_parser
import tyro

from jspec.common.options import Option, flat_fields
from jspec.workflows.options import METHODS, options_of_methods, resolve

T = TypeVar("T")
_REPEATED = {"stop": "TEXT", "factor": "NAME=VALUE"}  # One string for each flag, so that a prompt may follow.
_parse_docstrings = functools.cache(docstring_parser.parse_from_object)


def parse(cls: type[T], command: str, arguments: Sequence[str]) -> T:
    return resolve(cls, read_flags(cls, command, arguments))


def read_flags(cls: Any, command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The options that were typed, and no others."""
    flags = _flags({name: option for name, option in flat_fields(cls).items() if name not in METHODS})
    for name in flags.keys() & _REPEATED:
        help = f"{_description(flat_fields(cls)[name])} May be repeated."
        described = tyro.conf.arg(default=(), metavar=_REPEATED[name], help=help)
        flags[name] = Annotated[tuple[str, ...], tyro.conf.UseAppendAction, described]
    for table, options in options_of_methods(cls, _named_methods(command, arguments)).items():
        flags[table] = Annotated[_typed_dict(_flags(options)), tyro.conf.arg(name=METHODS[table][0])]
    typed = tyro.cli(_typed_dict(flags), args=list(arguments), prog=f"jspec {command}", description=inspect.getdoc(cls))
    return {name: value for name, value in typed.items() if value != {} and (name not in _REPEATED or value)}


def _named_methods(command: str, arguments: Sequence[str]) -> dict[str, str]:
    """A first pass, since the methods decide which other flags there are."""
    parser = argparse.ArgumentParser(f"jspec {command}", add_help=False, allow_abbrev=False)
    for name in ("target", "draft", *(kind for kind, _ in METHODS.values())):
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="?")
    return {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value}


def _flags(options: Mapping[str, Option]) -> dict[str, Any]:
    return {name: _flag(option) for name, option in options.items()}


def _flag(option: Option) -> Any:
    """Its type in a TypedDict. tyro leaves a key that is NotRequired out of its result, unless the flag is typed."""
    if isinstance(option.hint, type) and dataclasses.is_dataclass(option.hint):  # Its flags have its name as a prefix.
        return _typed_dict(_flags(flat_fields(option.hint)))
    is_required = option.default is dataclasses.MISSING
    hint = "(required)" if is_required else "" if option.default in (None, ()) else f"(default: {option.default})"
    described = tyro.conf.arg(help=_description(option), help_behavior_hint=hint)
    flag: Any = Annotated[option.hint, described]
    if option.name == "coupled":  # A pair of flags, --coupled and --no-coupled.
        flag = Annotated[flag, tyro.conf.DisallowNone]
    return flag if is_required else NotRequired[flag]


def _typed_dict(flags: dict[str, Any]) -> Any:
    return TypedDict("Flags", flags)  # type: ignore[operator]


def _description(option: Option) -> str:
    """The string under its field, or else what a function in the record's `arguments_of` says of that argument."""
    bases = filter(dataclasses.is_dataclass, option.record.__mro__)
    sources = [*bases, *getattr(option.record, "arguments_of", ())]
    texts = (one.description for at in sources for one in _parse_docstrings(at).params if one.arg_name == option.name)
    return " ".join(next(filter(None, texts), "").split())
