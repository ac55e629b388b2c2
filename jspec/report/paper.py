"""The table that papers print: methods by data sets, in blocks, with intervals and the best in bold."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jspec.common.errors import require, unknown
from jspec.evaluation.estimates import Estimate, mean
from jspec.evaluation.tables import Cell, Marked, Table, for_latex, for_markdown, one_line
from jspec.report.factors import CONDITIONS, Factors, words
from jspec.report.study import MEASURE_KEYS, MEASURES, NEEDS, Entry, Runs, Study

_PARTS = ("group", "category")  # Factors that split one run's prompts.
_DATA_SETS = ("prompts", *_PARTS)
_MOST_DEFAULT_COLUMNS = 8


class _Measured(NamedTuple):
    entry: Entry
    factors: Factors  # The entry's, and its group or category if the prompts are split.
    estimate: Estimate


@dataclass(frozen=True)
class Figure:
    """One number of the table."""

    value: float
    interval: tuple[float, float] | None
    is_best: bool
    is_noisy: bool

    def note(self) -> str:
        return (" ({:.2f} to {:.2f})".format(*self.interval) if self.interval else "") + " \N{DAGGER}" * self.is_noisy

    def marked(self) -> Marked:
        number = f"{self.value:.2f}"
        markdown, latex = (f"**{number}**", rf"\mathbf{{{number}}}") if self.is_best else (number, number)
        if self.interval:
            latex += "_{{{:+.2f}}}^{{{:+.2f}}}".format(*(end - self.value for end in self.interval))
        return Marked(markdown + self.note(), f"${latex}$" + r"\dag" * self.is_noisy)


@dataclass(frozen=True)
class PaperTable:
    """What `paper_table` returns. Figures have 95% intervals, and the best lossless one of each column in a block is
    bold. A dagger marks a speed-up that was timed once, or was noisy.
    """

    title: str
    """The measure."""
    columns: list[str]
    """The columns' names."""
    blocks: dict[str, dict[str, list[Figure | None]]]
    """By the block's name and then the row's: each column's `value` and `interval`."""
    rows: list[dict[str, Any]]
    """The same in tidy form, for `pandas.DataFrame`: a row for each figure, and a column for each factor."""

    def __repr__(self) -> str:
        return self.markdown()

    def markdown(self) -> str:
        """As Markdown."""
        return self._table().markdown()

    def latex(self) -> str:
        """As a LaTeX `tabular`, which needs the package booktabs."""
        return self._table().latex()

    def csv(self) -> str:
        """`rows` as CSV."""
        return Table.of(self.title, self.rows).csv()

    def _table(self) -> Table:
        lines: list[list[Cell]] = []
        for block, rows in self.blocks.items():
            if block:  # \rlap lets a long name run on under the other columns.
                latex = r"\midrule " * bool(lines) + rf"\rlap{{\emph{{{for_latex(block)}}}}}"
                lines.append([Marked(f"*{for_markdown(block)}*", latex), *[None] * len(self.columns)])
            lines += [[name, *(one.marked() if one else Marked("", "--") for one in row)] for name, row in rows.items()]
        return Table(self.title, ["method", *self.columns], lines)


def paper_table(
    results: Runs, rows: Sequence[str] = (), columns: Sequence[str] = (), measure: str = "acceptance"
) -> PaperTable:
    """Methods by data sets, with a mean. Runs that differ only in their seeds are taken together.

    Args:
        results: Runs by name, as `run_experiment` returns them. A name of your own labels a method that has one run.
        rows: Factors, such as "drafter" or "nodes". The default is all that describe the method.
        columns: Factors, or "group" or "category" to split the prompts. The default is the data sets. Any factor that
            is in neither, such as the temperature, splits the table into blocks.
        measure: "acceptance", "per_sample", "speed_bench", "speedup", "likelihood" or "score".

    Returns:
        The table, for LaTeX, Markdown, CSV or pandas.
    """
    table = table_of(Study(results), rows, columns, measure)
    require(table.rows, f"No run has a {table.title}. That needs {NEEDS.get(measure, 'rounds')}.")
    return table


def table_of(study: Study, rows: Sequence[str], columns: Sequence[str], measure: str) -> PaperTable:
    if measure not in MEASURES:
        raise unknown("measure", measure, MEASURES)
    rows, columns, blocks = _layout(study, rows, columns, measure)
    grid = defaultdict[str, defaultdict[str, dict[str, _Measured]]](lambda: defaultdict(dict))
    for found in (one for entry in study.entries for one in _measured(entry, [*rows, *columns], measure)):
        factors = found.factors
        block = words({key: factors[key] for key in blocks if key in factors})
        row = ", ".join(
            filter(None, [study.label(found.entry, rows), *(factors[key] for key in rows if key in _PARTS)])
        )
        named = {key: factors[key] for key in columns if key in factors}
        column = ", ".join(value if isinstance(value, str) else f"{key} {value}" for key, value in named.items())
        grid[one_line(block)][one_line(row or "all")][one_line(column or MEASURES[measure])] = found
    lines = [row for block in grid.values() for row in block.values()]
    names = list(dict.fromkeys(name for line in lines for name in line))
    whole = [line for line in lines if len(line) == len(names)]
    if whole and len(names) > 1 and {*columns} <= {*_DATA_SETS}:
        names.append("mean" if "mean" not in names else "mean of the columns")
        for line in whole:
            first, estimate = line[names[0]], mean([one.estimate for one in line.values()])
            line[names[-1]] = _Measured(first.entry, first.factors | dict.fromkeys(columns, names[-1]), estimate)
    tidy = [
        dict.fromkeys(study.keys)
        | factors
        | {"measure": MEASURE_KEYS[measure], "value": estimate.value}
        | dict(zip(("low", "high"), estimate.interval or (None, None), strict=True))
        | {"runs": len(entry.runs), "lossless": entry.lossless}
        for line in lines
        for entry, factors, estimate in line.values()
    ]
    return PaperTable(MEASURES[measure], names, {name: _block(own, names, measure) for name, own in grid.items()}, tidy)


def _layout(
    study: Study, rows: Sequence[str], columns: Sequence[str], measure: str
) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
    rows, columns = ([given] if isinstance(given, str) else list(given) for given in (rows, columns))
    study.check_factors([*rows, *columns], also=_DATA_SETS)
    require(not {*rows} & {*columns}, f"{', '.join({*rows} & {*columns})} cannot be in both rows and columns.")
    require(not {*_PARTS} <= {*rows, *columns}, "Choose group or category, not both.")
    if measure == "speedup":  # A run is timed as a whole.
        rows, columns = ([key for key in own if key not in _PARTS] for own in (rows, columns))
    if not columns and not {*rows} & {*_DATA_SETS}:
        few_groups = 1 < len(study.entries[0].parts("group")) <= _MOST_DEFAULT_COLUMNS and measure != "speedup"
        columns = ["prompts"] if "prompts" in study.keys else ["group"] if few_groups else []
    rows = rows or [key for key in study.keys if key not in (*CONDITIONS, *columns)]
    # A factor that the rows and columns already settle, as the drafter settles a head's architecture, needs no block.
    placed, blocks = [*rows, *columns], list[str]()
    for key in sorted((key for key in study.keys if key not in placed), key=lambda key: key not in CONDITIONS):
        values = defaultdict(set)
        for entry in study.entries:
            values[tuple(entry.factors.get(other) for other in (*placed, *blocks))].add(entry.factors.get(key))
        if key in CONDITIONS or any(len(own) > 1 for own in values.values()):
            blocks.append(key)
    return rows, columns, blocks


def _measured(entry: Entry, keys: Sequence[str], measure: str) -> Iterator[_Measured]:
    split = next((key for key in keys if key in _PARTS), None)
    for name, part in entry.parts(split).items() if split else [(None, None)]:
        if estimate := entry.measure(measure, part):
            yield _Measured(entry, entry.factors | ({split: name} if split else {}), estimate)


def _block(rows: dict[str, dict[str, _Measured]], columns: list[str], measure: str) -> dict[str, list[Figure | None]]:
    def figure(row: dict[str, _Measured], column: str) -> Figure | None:
        if column not in row:
            return None
        entry, _, estimate = row[column]
        rivals = [one[column].estimate.value for one in rows.values() if column in one and one[column].entry.lossless]
        is_best = bool(entry.lossless) and len(rivals) > 1 and math.isclose(estimate.value, max(rivals))
        is_noisy = measure == "speedup" and any(run.speed.get("noisy", True) for run in entry.runs)
        return Figure(estimate.value, estimate.interval, is_best, is_noisy and entry.factors["drafter"] != "none")

    return {name: [figure(row, column) for column in columns] for name, row in rows.items()}
