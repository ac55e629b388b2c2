"""Charts as figures for a paper: a panel for each setting, and one colour for each method throughout."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jspec.common.errors import require, unknown
from jspec.evaluation import plots
from jspec.evaluation.diagnose import CAUSES
from jspec.evaluation.estimates import Estimate
from jspec.report.charts import Chart, Curve, charts, methods
from jspec.report.diagnosis import FLAGS_FOR
from jspec.report.factors import DEFAULT, Factors, words
from jspec.report.study import NEEDS, Runs, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN_INCHES, PAGE_INCHES, MOST_PANELS = 3.25, 6.75, 12
# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#F0E442")
_MARKERS, _DASHES = "os^Dv<>PX", ("-", "--", ":", "-.")
_OF_CAUSES = dict(zip(CAUSES, ("#332288", "#88CCEE", "#DDCC77", "#882255", "#DDDDDD"), strict=True))  # Paul Tol's.
_NEEDS = NEEDS | FLAGS_FOR | {"choices": "--adaptive"}
Styles = Mapping[str, dict[str, Any]]


def plot(results: Runs, kind: str, axes: "Axes | None" = None, **where: Any) -> "Axes":
    """Draw one panel of a report's plot, in the report's colours.

    Args:
        results: Runs by name, as `run_experiment` returns them.
        kind: The name of a file in a report's plots/: "comparison", "speedup", "against_FACTOR", "likelihood",
            "score", "by_depth", "conditional", "by_position", "by_context", "choices", "causes", "by_nodes" or
            "calibration".
        axes: Matplotlib's, to draw on. The default is a new figure of a column's width.
        where: The values of factors that choose the panel, such as `temperature=0`.

    Returns:
        The axes.
    """
    study = Study(results)
    if kind not in (known := charts(study)):
        raise unknown("plot", kind, known)
    chart, chosen = known[kind](), [entry.factors for entry in study.matching(where)]
    require(chart.curves, f"These runs have nothing for {kind!r}, which needs {_NEEDS.get(kind, 'more drafted runs')}.")
    panels = [
        one for one in chart.panels() if any(all(own.get(k, DEFAULT) == v for k, v in one.items()) for own in chosen)
    ]
    offered = "; ".join(map(words, (panels or chart.panels())[:4]))
    require(len(panels) == 1, f"This plot has {len(panels)} such panels. Choose one by its factors, as in: {offered}.")
    with plots.paper_style():
        if axes is None:
            from matplotlib.figure import Figure

            axes = Figure(figsize=(COLUMN_INCHES, 2.4), layout="constrained").subplots()
        if handles := _draw(axes, chart, panels[0], styles_of(study)):
            axes.legend(list(handles.values()), list(handles))
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    return axes


def styles_of(study: Study) -> Styles:
    looks = (itertools.cycle(each) for each in (_COLOURS, _MARKERS, [dash for dash in _DASHES for _ in _COLOURS]))
    return {
        name: {"color": colour, "marker": marker, "linestyle": dash}
        for name, colour, marker, dash in zip(dict.fromkeys(methods(study).values()), *looks, strict=False)
    }


def figure_of(chart: Chart, styles: Styles) -> "Figure":
    from matplotlib.figure import Figure

    panels, is_bars = chart.panels()[:MOST_PANELS], chart.style != "lines"
    names = [name for name in styles if any(curve.method == name for curve in chart.curves)]
    width = COLUMN_INCHES if len(panels) <= (1 if is_bars else 4) else PAGE_INCHES
    across = min(len(panels), 2 if len(panels) <= 4 else 3 if is_bars or len(panels) in (5, 6, 9) else 4)
    down = -(-len(panels) // across)
    in_legend = list(CAUSES) if chart.style == "stacks" else [] if is_bars else names
    legend_columns = max(1, min(len(in_legend), int(width / (0.5 + 0.055 * max(map(len, in_legend), default=0)))))
    height = 0.45 + 0.25 * len(names) if is_bars else 1.9 if across == 1 else 1.55
    height = down * height + 0.3 + 0.15 * -(-len(in_legend) // legend_columns)
    with plots.paper_style():
        figure = Figure(figsize=(width, height), layout="constrained")
        grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
        handles: dict[str, Any] = {}
        for place, axes in enumerate(grid):
            if place >= len(panels):
                axes.set_visible(False)
                continue
            handles |= _draw(axes, chart, panels[place], styles, names)
            axes.set_title(_title(panels[place], int(14 * width / across)))
            axes.set_ylabel(chart.y_label if place % across == 0 else "")
            if place + across >= len(panels):
                axes.tick_params(labelbottom=True)
                axes.set_xlabel(textwrap.fill(chart.x_label, int(15 * width / across)))
        if in_legend:
            shown = [name for name in in_legend if name in handles]
            labels = [textwrap.fill(name, int(17 * width)) for name in shown]
            place_of_legend: Any = {"loc": "outside lower center", "ncols": legend_columns}
            figure.legend([handles[name] for name in shown], labels, **place_of_legend)
    return figure


def _title(panel: Factors, width: int) -> str:
    """Lines break between factors where they can, so that no value is parted from its name."""
    parts = (words({key: value}) for key, value in panel.items())
    glued = (part.replace(" ", "\N{NO-BREAK SPACE}") if len(part) < width else part for part in parts)
    return textwrap.fill(", ".join(glued), width, break_on_hyphens=False)


def _draw(axes: Any, chart: Chart, panel: Factors, styles: Styles, rows: Sequence[str] = ()) -> dict[str, Any]:
    """Returns what belongs in a legend. `rows` are the methods that bars leave a place for."""
    curves = [curve for curve in chart.curves if curve.facet.items() <= panel.items()]
    if chart.style == "lines":
        return _lines(axes, chart, curves, styles)
    rows, handles = rows or list(dict.fromkeys(curve.method for curve in curves)), {}
    for curve in curves:
        row, left = rows.index(curve.method), 0.0
        for part, estimate in curve.points:
            assert estimate is not None
            if chart.style == "stacks":
                handles[part] = axes.barh(row, estimate.value, 0.7, left, color=_OF_CAUSES[part])
                left += estimate.value
            else:
                axes.barh(row, estimate.value, 0.7, color=styles[curve.method]["color"])
                ends = estimate.interval or (estimate.value,) * 2
                axes.plot(ends, [row, row], color="#444444", linewidth=1)
                axes.annotate(f"{estimate.value:.2f}", (ends[1], row), (3, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [textwrap.fill(name, 30) for name in rows], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0 if chart.style == "stacks" else 0.2)
    axes.grid(axis="y", visible=False)
    return handles


def _lines(axes: Any, chart: Chart, curves: Sequence[Curve], styles: Styles) -> dict[str, Any]:
    from matplotlib import ticker
    from matplotlib.collections import LineCollection

    handles = {}
    for curve in curves:
        style = styles[curve.method]
        (xs, x_ends), (ys, y_ends) = (_with_ends(side) for side in zip(*curve.points, strict=True))
        (handles[curve.method],) = axes.plot(xs, ys, markersize=3 if len(xs) <= 20 else 0, linewidth=1, **style)
        bars = [[(x, low), (x, high)] for x, low, high in zip(xs, *y_ends, strict=True)]
        bars += [[(low, y), (high, y)] for y, low, high in zip(ys, *x_ends, strict=True)]
        axes.add_collection(LineCollection(bars, colors=style["color"], linewidth=0.7, alpha=0.7), autolim=False)
        # An interval from two or three prompts can be vast. It runs off the plot, and does not flatten the rest.
        usual = 2 * np.median(np.ptp(y_ends, axis=0))
        lowest = np.maximum(np.array(ys) - usual, -np.inf if chart.floor is None else chart.floor)
        for x, y in zip(x_ends, np.clip(y_ends, lowest, np.array(ys) + usual), strict=True):
            axes.update_datalim(np.column_stack([x, y]))
    if chart.diagonal:
        axes.plot([0, 1], [0, 1], color="#888888", linewidth=0.6, zorder=0)
    if chart.floor is not None:
        axes.update_datalim([(0, chart.floor)], updatex=False)
    axes.autoscale_view()
    places = sorted({x for curve in chart.curves for x, _ in curve.points if not isinstance(x, Estimate)})
    if chart.doubling:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks := places[:: -(-len(places) // 5)], [f"{x:g}" for x in ticks])
        axes.minorticks_off()
    else:
        whole = bool(places) and all(isinstance(x, int) for x in places)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=whole, steps=[1, 2, 5, 10]))
    return handles


def _with_ends(values: Sequence[Any]) -> tuple[list[float], list[Any]]:
    middles = [getattr(value, "value", value) for value in values]
    ends = [getattr(value, "interval", None) or (middle, middle) for value, middle in zip(values, middles, strict=True)]
    return middles, list(zip(*ends, strict=True))
