"""Flags from dataclasses, with a method's own options as --drafter.NAME and the like."""

import argparse
import dataclasses
import typing
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import tyro

from jspec.models.loading import DEFAULT_TARGET
from jspec.workflows.grid import METHODS
from jspec.workflows.options import DecodingOptions, MethodOptions

T = TypeVar("T")


def parse(cls: type[T], command: str, arguments: Sequence[str]) -> T:
    """Which flags exist depends on the methods that are named, so those names are read first."""
    tables = {
        table: method
        for table, method in METHODS.items()
        if hasattr(cls, method[0]) and table in typing.get_type_hints(cls)
    }
    first_pass = argparse.ArgumentParser(f"jspec {command}", add_help=False, allow_abbrev=False)
    for kind, _ in tables.values():
        first_pass.add_argument(f"--{kind}", default=getattr(cls, kind))
    first_pass.add_argument("--target", nargs="?", default=DEFAULT_TARGET)
    names = vars(first_pass.parse_known_args(arguments)[0])
    if issubclass(cls, MethodOptions):
        names["drafter"] = cls.drafter_for(names["drafter"], names["target"] or "")

    fields: list[Any] = []
    for table, (kind, find) in tables.items():
        if names[kind]:
            config = find(names[kind]).config_type
            fields.append((table, Annotated[config, tyro.conf.arg(name=kind)], dataclasses.field(kw_only=True)))
        else:
            fields.append((table, Annotated[Any, tyro.conf.Suppress], None))
    if hasattr(cls, "stop"):  # One string per flag, so that a prompt may follow.
        flag = tyro.conf.arg(metavar="TEXT", help="End when the text contains this. May be repeated.")
        fields.append(("stop", Annotated[tuple[str, ...], tyro.conf.UseAppendAction, flag], ()))
    flags = dataclasses.make_dataclass(cls.__name__, fields, bases=(cls,), frozen=True)
    parsed: Any = tyro.cli(flags, args=list(arguments), prog=f"jspec {command}", description=cls.__doc__)
    values = {field.name: getattr(parsed, field.name) for field in dataclasses.fields(flags)}
    options = cls(**values | {table: dataclasses.asdict(values[table]) if values[table] else {} for table in tables})
    if not isinstance(options, DecodingOptions):
        return options
    given = {word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    return options.with_generation_config(given)
