from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.report.contents import headline, labelled
from jspec.workflows.experiment import run_experiment


@dataclass(frozen=True)
class Command:
    """Run an experiment file. Run again, it runs only new or changed cells."""

    experiment: tyro.conf.Positional[Path]
    out: Path
    """The folder for corpora, heads and results."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Command, "run", arguments)
    headline(labelled(run_experiment(command.experiment, command.out))).print()
    say(f"The results are in {command.out}. For a page of them: jspec report {command.out}")
