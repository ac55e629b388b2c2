from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from jspec.cli.parsing import parse
from jspec.deploy.export import FormatName, export_head
from jspec.heads.files import load_head
from jspec.heads.files.own_target import loading_target_of
from jspec.models.loading import DTypeName, load_target


@dataclass(frozen=True)
class Export:
    """Write a head for SafeAILab's EAGLE, SGLang (specforge, or dflash for a block head) or vLLM (speculators). The
    format mtp writes an MTP layer under the target's own tensor names.
    """

    head: tyro.conf.Positional[str]
    """A folder or a Hugging Face name."""
    format: FormatName
    out: Path
    """A new or empty folder."""
    target: str | None = None
    """The model that the head drafts for. The default is the one that it names."""
    dtype: DTypeName = "auto"
    """Of the tensors written. auto is float32 on a CPU and bfloat16 elsewhere."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Export, "export", arguments)
    with loading_target_of(command.head, command.target) as name:
        target = load_target(name, dtype=command.dtype, layers=False)
    export_head(load_head(command.head, target), target, command.format, command.out)
    print(command.out)
