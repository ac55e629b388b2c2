from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.deploy.check import Server, check_head


@dataclass(frozen=True)
class Check:
    """Say whether a head will load, from configs and tensor headers alone. Exits with 1 if there is a problem."""

    head: tyro.conf.Positional[str]
    """A folder or a Hugging Face name."""
    target: str | None = None
    """The model that it drafts for. The default is the one that the head names, or else jspec's default."""
    server: Annotated[Server | None, tyro.conf.arg(name="for")] = None
    """Also say whether this server will read it as jspec does."""


def main(arguments: Sequence[str]) -> int:
    command = parse(Check, "check", arguments)
    found = check_head(command.head, command.target, command.server)
    lines = [f"{name}: {value}" for name, value in found.facts.items()]
    if found.problems:
        lines += [
            f"Problems{f' for {command.server}' if command.server else ''}:",
            *(f"- {one}" for one in found.problems),
        ]
    else:
        lines.append("jspec will load it" + (f", and {command.server} will read it alike." if command.server else "."))
    print(printable("\n".join(lines)))
    return int(bool(found.problems))
