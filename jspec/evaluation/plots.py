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


def rendered(figure: "Figure", format: str) -> bytes:
    import matplotlib

    # Venues refuse the default, Type 3 fonts. Type 42 is TrueType.
    with io.BytesIO() as file, warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # With no date in it, the same results give the same file.
        metadata = {"CreationDate": None} if format == "pdf" else None
        figure.savefig(file, format=format, metadata=metadata, dpi=200)
        return file.getvalue()


def save(figure: "Figure", path: Path) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(rendered(figure, path.suffix.lstrip(".")))


def draw_lines(axes: Any, series: Series, x_label: str, y_label: str, marker: str = "o") -> None:
    from matplotlib.ticker import MaxNLocator

    handles = [axes.plot(*points, marker=marker, markersize=4)[0] for points in series.values()]
    axes.set(xlabel=x_label, ylabel=y_label)
    if all(isinstance(x, int) for xs, _ in series.values() for x in xs):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if len(series) > 1:
        axes.legend(handles, list(series), fontsize=8)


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
