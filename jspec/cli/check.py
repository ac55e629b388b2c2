from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.deploy.check import check_head
from jspec.deploy.engines import EngineName


@dataclass(frozen=True)
class Check:
    """Say whether a head will load, from configs and tensor headers alone. Exits with 1 if there is a problem."""

    head: tyro.conf.Positional[str]
    """A folder or a Hugging Face name."""
    target: str | None = None
    """The model that it drafts for. The default is the one that the head names, or else jspec's default."""
    engine: Annotated[EngineName | None, tyro.conf.arg(name="for")] = None
    """Also say whether this engine will run it as jspec does."""


def main(arguments: Sequence[str]) -> int:
    command = parse(Check, "check", arguments)
    found, engine = check_head(command.head, command.target, command.engine), command.engine
    lines = [f"{name}: {value}" for name, value in found.facts.items()]
    if found.problems:
        lines += [f"Problems for {engine}:" if engine else "Problems:", *(f"- {one}" for one in found.problems)]
    elif engine is None:
        lines.append("jspec will load it.")
    else:
        once = f", once `jspec export --for {engine}` has written it" if found.facts["format"] == "jspec" else ""
        lines.append(f"jspec will load it, and {engine} will read it alike{once}.")
    print(printable("\n".join(lines)))
    return int(bool(found.problems))
