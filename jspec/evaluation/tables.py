"""One table, written for a terminal, Markdown, CSV or LaTeX. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.console
import rich.table
import tabulate
from rich.text import Text

from jspec.common.console import printable

# After the \\ that ends a row, LaTeX would read [ or * as an argument of it.
_LATEX_ESCAPES = str.maketrans(tabulate.LATEX_ESCAPE_RULES | {"|": r"\textbar{}", "[": "{[}", "*": "{*}"})


@dataclass(frozen=True)
class Marked:
    """A cell with markup of its own, which is not escaped."""

    markdown: str
    latex: str


Cell = str | int | float | Marked | None


def one_line(text: object) -> str:
    return printable(re.sub(r"\s", " ", str(text)))


def for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~!#])", r"\\\1", text)


def for_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.3f}" if abs(cell) < 10 else f"{cell:.1f}"
    return "" if cell is None else one_line(cell)


@dataclass(frozen=True)
class Table:
    """The first column names the rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, Any]]) -> "Table":
        header = list(dict.fromkeys(key for row in rows for key in row))
        return cls(title, header, [[row.get(key) for key in header] for row in rows])

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.header)) if any(row[index] is not None for row in self.rows)]
        return Table(self.title, [self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def text_rows(self) -> list[list[str]]:
        """The header and the rows, as one line of text per cell."""
        return [[_text(cell) for cell in row] for row in (self.header, *self.rows)]

    def print(self) -> None:
        header, *rows = self.text_rows()
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, title=Text(self.title), title_justify="left", pad_edge=False)
        for index, name in enumerate(header):
            table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console = rich.console.Console()
        (console if console.is_terminal else rich.console.Console(width=200)).print(table)

    def markdown(self) -> str:
        return self._laid_out("pipe", lambda one: one.markdown if isinstance(one, Marked) else for_markdown(_text(one)))

    def csv(self) -> str:
        def safe(cell: Cell) -> Cell:
            # A spreadsheet would run such a cell as a formula.
            return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(map(safe, row) for row in (self.header, *self.rows))
        return buffer.getvalue()

    def latex(self) -> str:
        """A `tabular` with the rules of booktabs. tabulate's own format for that would escape the marked cells."""
        text = self._laid_out("latex_raw", lambda one: one.latex if isinstance(one, Marked) else for_latex(_text(one)))
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            text = text.replace(r"\hline", rule, 1)
        return text

    def _laid_out(self, format: str, escaped: Callable[[Cell], str]) -> str:
        header, *rows = ([escaped(cell) for cell in row] for row in (self.header, *self.rows))
        alignment = ["left", *["right"] * (len(header) - 1)] if rows else None
        return tabulate.tabulate(rows, header, format, disable_numparse=True, colalign=alignment) + "\n"
