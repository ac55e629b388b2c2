from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.evaluation.costs import RoundCosts
from jspec.evaluation.results import Results, load_all
from jspec.report import report_on, servers
from jspec.report.factors import shortest_ends
from jspec.report.study import Study

SHOWN_ROWS = 20


@dataclass(frozen=True)
class Report:
    """Write report.html, tables/ and plots/ for one or several folders of results."""

    folders: tyro.conf.Positional[tuple[Path, ...]]
    """Each is the --out of `jspec run` or `jspec bench`, or a folder of several bench folders."""
    rows: tuple[str, ...] = ()
    """The factors in the rows of the paper's table, such as drafter and nodes. The default is all of the method's."""
    columns: tuple[str, ...] = ()
    """The factors in its columns, or group or category. The default is the data sets. The rest make blocks."""
    baseline: tuple[str, ...] = ()
    """FACTOR=VALUE. Pair each cell with the one that has this value at its own settings."""
    costs: Path | None = None
    """A file from `jspec costs`, for the fastest tree at each batch size."""
    out: Path | None = None
    """Where to write. The default is the first folder."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Report, "report", arguments)
    require(command.folders, "Name a folder of results: jspec report DIR")
    baseline = {}
    for text in command.baseline:
        factor, equals, value = (part.strip() for part in text.partition("="))
        require(equals, f"--baseline takes FACTOR=VALUE, such as drafter=ngram, not {text!r}.")
        baseline[factor.replace("-", "_")] = value
    rows, columns = (
        [name.replace("-", "_") for word in words for name in word.split(",") if name]
        for words in (command.rows, command.columns)
    )
    costs = None if command.costs is None else RoundCosts.load(command.costs)
    study = Study(_joined(command.folders), named=False)
    page = report_on(study, command.out or command.folders[0], rows, columns, baseline, costs)
    for name, table in servers.tables(study).items():
        replace(table, rows=table.rows[:SHOWN_ROWS]).print()
        if len(table.rows) > SHOWN_ROWS:
            say(f"All {len(table.rows)} rows are on the page, and in tables/{name}.csv.")
    for note in servers.notes(study):
        warn(note)
    print(page)


def _joined(folders: Sequence[Path]) -> dict[str, Results]:
    """A name that two folders have gets its folder in front."""
    labels = shortest_ends(dict.fromkeys(str(folder.resolve()) for folder in folders))
    found = {label: load_all(Path(folder), details=False) for folder, label in labels.items()}
    counts = Counter(name for runs in found.values() for name in runs)
    return {
        name if counts[name] == 1 else f"{label}: {name}": run
        for label, runs in found.items()
        for name, run in runs.items()
    }
