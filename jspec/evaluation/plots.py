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


def learning_curve(rows: Sequence[Mapping[str, Any]]) -> "Figure":
    tokens = [row["tokens"] / 1000 for row in rows]
    held_out = {row["tokens"] / 1000: row["acceptance_length"] for row in rows if row.get("acceptance_length")}
    with panels(3 if held_out else 2, width=4.2) as (figure, axes):
        axes[0].plot(tokens, [row["loss"] for row in rows])
        lines = axes[1].plot(tokens, [row["accuracy"] for row in rows])
        axes[1].legend(lines, [f"depth {depth + 1}" for depth in range(len(lines))], fontsize=8)
        if held_out:
            axes[2].plot(list(held_out), list(held_out.values()), marker="o", markersize=4)
        for panel, label in zip(axes, ("loss", "training accuracy", "held-out acceptance length"), strict=False):
            panel.set(xlabel="thousands of supervised tokens seen", ylabel=label)
    return figure
