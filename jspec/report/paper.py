"""The table that papers print: methods by data sets, in blocks, with intervals and the best in bold."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jspec.common.errors import require, unknown
from jspec.evaluation.estimates import Estimate, mean
from jspec.evaluation.tables import Table, for_latex, for_markdown, markdown_table, one_line
from jspec.report.factors import CONDITIONS, words
from jspec.report.study import MEASURE_KEYS, MEASURES, NEEDS, Entry, Runs, Study

_PARTS = ("group", "category")  # Factors that split one run's prompts.
_DATA_SETS = ("prompts", *_PARTS)
_MOST_DEFAULT_COLUMNS = 8


@dataclass(frozen=True)
class Figure:
    """One number of the table."""

    value: float
    interval: tuple[float, float] | None
    is_best: bool
    is_noisy: bool

    def latex(self) -> str:
        text = rf"\mathbf{{{self.value:.2f}}}" if self.is_best else f"{self.value:.2f}"
        if self.interval:
            text += "_{{{:+.2f}}}^{{{:+.2f}}}".format(*(end - self.value for end in self.interval))
        return f"${text}$" + r"\dag" * self.is_noisy

    def note(self) -> str:
        return (" ({:.2f} to {:.2f})".format(*self.interval) if self.interval else "") + " \N{DAGGER}" * self.is_noisy

    def markdown(self) -> str:
        return (f"**{self.value:.2f}**" if self.is_best else f"{self.value:.2f}") + self.note()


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
        lines = [["method", *map(for_markdown, self.columns)]]
        for block, rows in self.blocks.items():
            lines += [[f"*{for_markdown(block)}*", *[""] * len(self.columns)]] if block else []
            lines += [
                [for_markdown(name), *(one.markdown() if one else "" for one in row)] for name, row in rows.items()
            ]
        return markdown_table(*lines)

    def latex(self) -> str:
        """As a LaTeX `tabular`, which needs the package booktabs."""
        lines = [rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}", r"\toprule"]
        lines.append(" & ".join(["Method", *map(for_latex, self.columns)]) + r" \\")
        for block, rows in self.blocks.items():
            lines.append(r"\midrule")
            if block:
                lines.append(rf"\multicolumn{{{len(self.columns) + 1}}}{{l}}{{\emph{{{for_latex(block)}}}}} \\")
            for name, row in rows.items():
                lines.append(" & ".join([for_latex(name), *(one.latex() if one else "--" for one in row)]) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def csv(self) -> str:
        """`rows` as CSV."""
        return Table.of(self.title, self.rows).csv()


def paper_table(
    results: Runs, rows: Sequence[str] = (), columns: Sequence[str] = (), measure: str = "acceptance"
) -> PaperTable:
    """Methods by data sets, with a mean. Runs that differ only in their seeds are taken together.

    Args:
        results: Runs by name, as `run_experiment` returns them. A name of your own labels a method that has one run.
        rows: Factors, such as "drafter" or "nodes". The default is all that describe the method.
        columns: Factors, or "group" or "category" to split the prompts. The default is the data sets. Any factor that
            is in neither, such as the temperature, splits the table into blocks.
        measure: "acceptance", "per_sample", "speedup", "likelihood" or "score".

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
    grid = defaultdict[str, Any](lambda: defaultdict(dict))
    for entry in study.entries:
        for factors, estimate in _figures(entry, [*rows, *columns], measure):
            block, row = words({key: factors[key] for key in blocks if key in factors}), study.label(entry, rows)
            row = ", ".join(filter(None, [row, *(factors[key] for key in rows if key in _PARTS)]))
            column = ", ".join(
                str(factors[key]) if isinstance(factors[key], str) else f"{key} {factors[key]}"
                for key in columns
                if key in factors
            )
            grid[one_line(block)][one_line(row or "all")][one_line(column or MEASURES[measure])] = (
                entry,
                factors,
                estimate,
            )
    names = list(dict.fromkeys(name for block in grid.values() for row in block.values() for name in row))
    if len(names) > 1 and {*columns} <= {*_DATA_SETS}:
        mean_name = "mean" if "mean" not in names else "mean of the columns"
        for row in (row for block in grid.values() for row in block.values() if len(row) == len(names)):
            entry, factors, _ = row[names[0]]
            row[mean_name] = entry, factors | dict.fromkeys(columns, mean_name), mean([one[2] for one in row.values()])
        names += [mean_name] * any(mean_name in row for block in grid.values() for row in block.values())
    tidy = [
        dict.fromkeys(study.keys)
        | factors
        | {"measure": MEASURE_KEYS[measure], "value": estimate.value}
        | dict(zip(("low", "high"), estimate.interval or (None, None), strict=True))
        | {"runs": len(entry.runs), "lossless": entry.lossless}
        for block in grid.values()
        for row in block.values()
        for entry, factors, estimate in row.values()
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


def _figures(entry: Entry, keys: Sequence[str], measure: str) -> Iterator[tuple[dict[str, Any], Estimate]]:
    split = next((key for key in keys if key in _PARTS), None)
    for name, part in entry.parts(split).items() if split else [(None, None)]:
        if estimate := entry.measure(measure, part):
            yield entry.factors | ({split: name} if split else {}), estimate


def _block(rows: dict[str, dict[str, Any]], columns: list[str], measure: str) -> dict[str, list[Figure | None]]:
    def figure(row: dict[str, Any], column: str) -> Figure | None:
        if column not in row:
            return None
        entry, _, estimate = row[column]
        rivals = [one[column][2].value for one in rows.values() if column in one and one[column][0].lossless]
        is_best = entry.lossless and len(rivals) > 1 and math.isclose(estimate.value, max(rivals))
        is_noisy = measure == "speedup" and any(run.speed.get("noisy", True) for run in entry.runs)
        return Figure(estimate.value, estimate.interval, is_best, is_noisy and entry.factors["drafter"] != "none")

    return {name: [figure(row, column) for column in columns] for name, row in rows.items()}
