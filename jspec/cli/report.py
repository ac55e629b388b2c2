from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from jspec.cli.parsing import parse
from jspec.evaluation.report import write_report


@dataclass(frozen=True)
class Report:
    """Write report.html, tables/ and plots/ into a folder of results."""

    folder: tyro.conf.Positional[Path]
    """The --out of `jspec run` or `jspec bench`, or a folder of several bench folders."""


def main(arguments: Sequence[str]) -> None:
    print(write_report(parse(Report, "report", arguments).folder))
