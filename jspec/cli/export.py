import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.errors import require
from jspec.deploy.engines import EngineName
from jspec.deploy.export import FormatName, export_for, export_head
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files import load_head, open_head
from jspec.heads.files.own_target import loading_target_of
from jspec.heads.shipped import located
from jspec.models.loading import DTypeName, load_target


@dataclass(frozen=True)
class Export:
    """Write a head for an engine, with the scripts that convert, serve and measure it, or in another tool's format."""

    head: tyro.conf.Positional[str]
    """A folder or a Hugging Face name."""
    out: Path
    """A new or empty folder."""
    engine: Annotated[EngineName | None, tyro.conf.arg(name="for")] = None
    """The engine that will serve it, which decides the format."""
    format: FormatName | None = None
    """In place of --for: write only the head, in this format."""
    target: str | None = None
    """The model that the head drafts for. The default is the one that it names."""
    dtype: DTypeName = "auto"
    """Of the tensors written, and of the files converted from them. auto is float32 on a CPU and bfloat16 elsewhere."""
    depth: int | None = None
    """With --for: levels below the root. The default is 4, or a block head's whole block."""
    width: int | None = None
    """With --for: the most children of a node. The default is 4 where the engine has trees, and otherwise 1."""
    nodes: int | None = None
    """With --for: the tree's size, root included. The default is 16, or the whole chain."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Export, "export", arguments)
    tree = {"depth": command.depth, "width": command.width, "nodes": command.nodes}
    require(bool(command.engine) != bool(command.format), "Give either --for ENGINE or --format FORMAT.")
    require(command.engine or set(tree.values()) == {None}, "--depth, --width and --nodes need --for ENGINE.")
    with loading_target_of(command.head, command.target) as name:
        target = load_target(name, dtype=command.dtype, layers=False)
    arch = open_head(located(command.head, target)).config.get("jspec", {}).get("arch")
    require(
        arch in (None, *ARCHITECTURES),
        f"No other tool has code for your architecture {arch}. Train with a built-in one, such as --arch eagle3.",
    )
    head = load_head(command.head, target)
    if command.format:
        export_head(head, target, command.format, command.out)
    elif command.engine:
        scripts = export_for(head, target, command.engine, command.out, **tree)
        commands = "".join(f"\n  sh {shlex.quote(str(command.out / script))}" for script in scripts)
        say(f"Next, with the last in another terminal while the server runs:{commands}")
    print(command.out)
