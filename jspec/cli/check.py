from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from jspec.cli.parsing import read_flags
from jspec.common.console import printable
from jspec.common.errors import require
from jspec.common.options import changed, group
from jspec.data.prompts import load_prompts
from jspec.deploy.check import check_head
from jspec.deploy.engines import EngineName
from jspec.heads.files.own_target import loading_target_of
from jspec.models.hub import DEFAULT_TARGET
from jspec.workflows.options import PromptFile, TargetOptions, resolve


@dataclass(frozen=True)
class Check:
    """Say whether a head will load, from configs and tensor headers alone. Exits with 1 if there is a problem.

    The default target is the one that the head names. The options from --dtype on are for --measure.
    """

    head: tyro.conf.Positional[str]
    """A folder or a Hugging Face name."""
    engine: Annotated[EngineName | None, tyro.conf.arg(name="for")] = None
    """Also say whether this engine will run it as jspec does."""
    measure: bool = False
    """For a head that disappoints: try the usual misreadings of its files, and report each one's acceptance length."""
    model: TargetOptions = group(TargetOptions, "target", "dtype", "system", "chat_template", "thinking")
    file: PromptFile = group(PromptFile)
    subset: int | None = None
    """Take this many of the prompts."""
    max_new_tokens: int = 96
    """The longest reply."""
    arch: str | None = None
    """The architecture of a user's own head, as module:attr."""


def main(arguments: Sequence[str]) -> int:
    given = read_flags(Check, "check", arguments)
    command = resolve(Check, given)
    if command.measure:
        require(command.engine is None, "--measure runs the head in jspec, and not in an engine. Leave --for out.")
        return _measure(command)
    idle = [f"--{name.replace('_', '-')}" for name in given if name not in ("head", "engine", "measure", "target")]
    require(not idle, f"Without --measure, check has no use for {', '.join(idle)}.")
    found, engine = check_head(command.head, command.model.target, command.engine), command.engine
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


def _measure(command: Check) -> int:
    from jspec.evaluation.misreadings import measure_misreadings

    file, given = command.file, command.model.target
    require(given or command.head != "own", "own is a target's own MTP layer. Name that model with --target.")
    prompts = load_prompts(file.prompts or "builtin", subset=command.subset, column=file.column, bad_rows=file.bad_rows)
    with loading_target_of(command.head, given, DEFAULT_TARGET) as name:
        target = changed(command.model, target=name).load_target(layers=False)
    found = measure_misreadings(command.head, target, prompts, max_new_tokens=command.max_new_tokens, arch=command.arch)
    print(printable(str(found)))
    return int(bool(found.cause))
