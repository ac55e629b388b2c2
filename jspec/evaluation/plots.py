"""Figures. Labels may hold users' text, so none is ever read as mathematics."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jspec.storage.files import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "font.size": 10,
}
_FOR_PAPERS = {"font.size": 7, "axes.titlesize": 7, "axes.linewidth": 0.6, "legend.columnspacing": 1.0}
Series = Mapping[str, tuple[Sequence[Any], Sequence[Any]]]  # x and y by label.


@contextlib.contextmanager
def panels(count: int, height: float = 3.6, width: float = 5.0, **shared: Any) -> Iterator[tuple["Figure", list[Any]]]:
    import matplotlib  # Slow to import, and most commands draw nothing.
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width * count, height), layout="constrained")
        yield figure, list(figure.subplots(1, count, squeeze=False, **shared)[0])


def paper_style() -> contextlib.AbstractContextManager[None]:
    import matplotlib

    return matplotlib.rc_context(_STYLE | _FOR_PAPERS)


def rendered(figure: "Figure", format: str, exact_size: bool = False) -> bytes:
    import matplotlib

    # Venues refuse the default, Type 3 fonts. Type 42 is TrueType.
    with io.BytesIO() as file, warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # With no date in it, the same results give the same file.
        metadata = {"CreationDate": None} if format == "pdf" else None
        size: Any = {"dpi": 200} if exact_size else {"dpi": 130, "bbox_inches": "tight"}
        figure.savefig(file, format=format, metadata=metadata, **size)
        return file.getvalue()


def save(figure: "Figure", path: Path) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(rendered(figure, path.suffix.lstrip(".")))


def draw_lines(axes: Any, series: Series, x_label: str, y_label: str, marker: str = "o", outside: bool = False) -> None:
    from matplotlib.ticker import MaxNLocator

    handles = [
        axes.plot(*points, marker=marker, markersize=4, linestyle=("-", "--", ":", "-.")[index // 10 % 4])[0]
        for index, points in enumerate(series.values())
    ]
    axes.set(xlabel=x_label, ylabel=y_label)
    if all(isinstance(x, int) for xs, _ in series.values() for x in xs):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if len(series) > 1:
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {}
        axes.legend(handles, list(series), fontsize=8, **place)


def lines(series: Series, x_label: str, y_label: str, floor: float = 1) -> "Figure":
    """The y axis includes `floor`, plain decoding's value, so that a trifling difference looks like one."""
    with panels(1, height=max(3.8, 0.19 * len(series) + 0.6), width=8.5) as (figure, (axes,)):
        draw_lines(axes, series, x_label, y_label, outside=True)
        axes.update_datalim([(0, floor)], updatex=False)
    return figure


def bars(labels: Sequence[str], columns: Mapping[str, Sequence[float | None]], intervals: Sequence[Any]) -> "Figure":
    """A panel of horizontal bars for each column. The first gets `intervals`."""
    width = (4.0 * len(columns) + 0.075 * max(map(len, labels))) / len(columns)
    with panels(len(columns), 1.0 + 0.32 * len(labels), width, sharey=True) as (figure, all_axes):
        for index, (axes, (title, values)) in enumerate(zip(all_axes, columns.items(), strict=True)):
            axes.barh(range(len(labels)), [value or 0 for value in values], color=f"C{index}", height=0.65)
            for row, (value, interval) in enumerate(zip(values, intervals, strict=True)):
                interval = interval if index == 0 and interval else (value or 0, value or 0)
                axes.plot(interval, [row, row], color="black", linewidth=1.2)
                text = "" if value is None else f"{value:.2f}" if value < 10 else f"{value:.1f}"
                axes.annotate(text, (interval[1], row), xytext=(4, 0), textcoords="offset points", va="center")
            axes.set_xlabel(title)
            axes.grid(axis="y", visible=False)
            axes.margins(x=0.15, y=0.02)
        all_axes[0].set_yticks(range(len(labels)), labels)
        all_axes[0].invert_yaxis()
    return figure


def learning_curve(rows: Sequence[Mapping[str, Any]]) -> "Figure":
    tokens, x_label = [row["tokens"] / 1000 for row in rows], "thousands of supervised tokens seen"
    validated = [row for row in rows if row.get("acceptance_length")]
    with panels(3 if validated else 2, width=4.2) as (figure, axes):
        draw_lines(axes[0], {"": (tokens, [row["loss"] for row in rows])}, x_label, "loss", marker="")
        by_depth = zip(*(row["accuracy"] for row in rows), strict=True)
        accuracy = {f"depth {depth}": (tokens, values) for depth, values in enumerate(by_depth, start=1)}
        draw_lines(axes[1], accuracy, x_label, "training accuracy", marker="")
        if validated:
            points = [row["tokens"] / 1000 for row in validated], [row["acceptance_length"] for row in validated]
            draw_lines(axes[2], {"": points}, x_label, "held-out acceptance length")
    return figure
