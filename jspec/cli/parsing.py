"""Flags from dataclasses, with a method's own options as --drafter.NAME and the like."""

import argparse
import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from jspec.common.option_groups import flat_fields, from_flat, groups_of, to_flat
from jspec.models.hub import DEFAULT_TARGET
from jspec.workflows.options import METHODS, DecodingOptions, with_generation_config

T = TypeVar("T")


def parse(cls: type[T], command: str, arguments: Sequence[str]) -> T:
    configs = _configs_of_methods(cls, command, arguments)
    parsed = tyro.cli(_flags(cls, configs), args=list(arguments), prog=f"jspec {command}", description=cls.__doc__)
    values = to_flat(parsed)
    options = from_flat(
        cls, values | {table: dataclasses.asdict(values[table]) if values[table] else {} for table in configs}
    )
    return with_generation_config(options, given_flags(arguments))


def given_flags(arguments: Sequence[str]) -> set[str]:
    """The names of the flags that were typed, with underscores."""
    return {word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}


def _configs_of_methods(cls: Any, command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """For each table of options, its method's config class or None. Which flags exist depends on the methods named."""
    fields = flat_fields(cls)
    tables = {table: method for table, method in METHODS.items() if table in fields}
    first_pass = argparse.ArgumentParser(f"jspec {command}", add_help=False, allow_abbrev=False)
    for kind, _ in tables.values():
        first_pass.add_argument(f"--{kind}", default=fields[kind][1])
    first_pass.add_argument("--target", nargs="?", default=DEFAULT_TARGET)
    first_pass.add_argument("--draft", nargs="?")
    names = vars(first_pass.parse_known_args(arguments)[0])
    if issubclass(cls, DecodingOptions):
        names["drafter"] = cls.drafter_for(names["drafter"], names["target"] or "", names["draft"])
    return {table: names[kind] and find(names[kind]).config_type for table, (kind, find) in tables.items()}


def _flags(cls: Any, configs: Mapping[str, Any]) -> Any:
    """A subclass for tyro, in which groups have no prefix and each table of options is its method's config."""
    fields: list[Any] = []
    for name, inner in groups_of(cls).items():
        field = dataclasses.field(kw_only=True, metadata={"group": True})
        fields.append((name, Annotated[_flags(inner, configs), tyro.conf.arg(name="")], field))
    own = typing.get_type_hints(cls)
    for table in own.keys() & configs.keys():
        if configs[table]:
            prefix = tyro.conf.arg(name=METHODS[table][0])
            fields.append((table, Annotated[configs[table], prefix], dataclasses.field(kw_only=True)))
        else:
            fields.append((table, Annotated[Any, tyro.conf.Suppress], None))
    if own.get("coupled") == bool | None:  # A pair of flags, --coupled and --no-coupled.
        fields.append(("coupled", Annotated[bool | None, tyro.conf.DisallowNone], None))
    if "stop" in own:  # One string per flag, so that a prompt may follow.
        flag = tyro.conf.arg(metavar="TEXT", help="End when the text contains this. May be repeated.")
        fields.append(("stop", Annotated[tuple[str, ...], tyro.conf.UseAppendAction, flag], ()))
    return dataclasses.make_dataclass(cls.__name__, fields, bases=(cls,), frozen=True, namespace={"__doc__": ""})
