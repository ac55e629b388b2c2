"""What each plot shows, as numbers. `drawing` draws them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from jspec.evaluation.diagnose import CAUSES
from jspec.evaluation.estimates import Estimate
from jspec.evaluation.metrics import POSITION_BUCKET, Figures
from jspec.report.diagnosis import Diagnosis
from jspec.report.factors import CONDITIONS, DEFAULT, Factors, is_number
from jspec.report.study import MEASURES, Entry, Study

Points = list[tuple[Any, Estimate | None]]  # An x may be an estimate too.
ACCEPTANCE = MEASURES["acceptance"]


@dataclass(frozen=True)
class Curve:
    method: str
    facet: Factors  # It is drawn in each panel that has these values.
    points: Points


@dataclass(frozen=True)
class Chart:
    x_label: str
    y_label: str
    style: Literal["lines", "bars", "stacks"] = "lines"
    floor: float | None = 1  # Kept in view, so that a trifling difference looks like one.
    doubling: bool = False  # Whether x has a logarithmic axis.
    diagonal: bool = False
    curves: list[Curve] = field(default_factory=list)

    def panels(self) -> list[Factors]:
        facets = list({frozenset(curve.facet.items()): curve.facet for curve in self.curves}.values())
        return [one for one in facets if not any(one.items() < other.items() for other in facets)]


def method_keys(study: Study) -> list[str]:
    """The factors that say which method it is. The numbers among the rest say how it is set."""
    numeric = {key for entry in study.entries for key, value in entry.factors.items() if is_number(value)}
    return [key for key in study.keys if key not in (*CONDITIONS, *numeric)]


def methods(study: Study) -> dict[Entry, str]:
    keys = method_keys(study)
    return {entry: study.label(entry, keys) for entry in study.entries}


def _faceted(study: Study, chart: Chart, points: Callable[[Entry], Points], along: Sequence[str] = ()) -> Chart:
    """Add each entry's points. Entries that differ only in the factors `along` share a curve."""
    found = {entry: own for entry in study.entries if (own := [point for point in points(entry) if point[1]])}
    names = methods(study)

    def splits(key: str) -> bool:
        values = defaultdict(set)
        for entry in found:
            values[names[entry], *(entry.factors.get(one) for one in along)].add(entry.factors.get(key))
        return key in CONDITIONS or any(len(own) > 1 for own in values.values())

    keys, curves = [key for key in study.keys if key not in along and splits(key)], defaultdict[Any, Points](list)
    for entry, own in found.items():
        applies = {key for other in found if names[other] == names[entry] for key in other.factors}
        curves[names[entry], tuple((key, entry.factors.get(key, DEFAULT)) for key in keys if key in applies)] += own
    for (method, facet), own in curves.items():
        in_order = (
            sorted(own, key=lambda point: point[0].value if isinstance(point[0], Estimate) else point[0])
            if along
            else own
        )
        chart.curves.append(Curve(method, dict(facet), in_order))
    return chart


def _drafted(figures: Callable[[Figures], Mapping[int, Estimate]]) -> Callable[[Entry], Points]:
    return lambda entry: list(figures(entry.figures).items()) if entry.factors["drafter"] != "none" else []


def _diagnosed(key: str, points: Callable[[Diagnosis], Iterable[tuple[Any, float]]]) -> Callable[[Entry], Points]:
    """From the entry's first seed, with no interval."""
    return lambda entry: (
        [(x, Estimate(y)) for x, y in points(Diagnosis(entry.runs[0]))] if entry.runs[0].findings.get(key) else []
    )


def _choices(entry: Entry) -> Points:
    return [(call["at"], Estimate(call["shape"]["nodes"])) for call in entry.runs[0].choices]


def _trade_off(study: Study, measure: str) -> Chart:
    def points(entry: Entry) -> Points:
        return [(acceptance, entry.measure(measure))] if (acceptance := entry.measure("acceptance")) else []

    settings = [key for key in study.keys if key not in (*CONDITIONS, *method_keys(study))]
    return _faceted(study, Chart(ACCEPTANCE, MEASURES[measure], floor=None), points, ["drafter", *settings])


def _grow_by_factors(values: set[float]) -> bool:
    """As budgets of nodes do, and unlike the evenly spaced steps of a training run."""
    low, high = min(values), max(values)
    return 0 < 8 * low <= high and statistics.median_low(values) < ((low + high) / 2 + math.sqrt(low * high)) / 2


def _sweep(study: Study, key: str) -> Chart:
    def points(entry: Entry) -> Points:
        return [(entry.factors[key], entry.measure("acceptance"))] if is_number(entry.factors.get(key)) else []

    values = {entry.factors[key] for entry in study.entries if is_number(entry.factors.get(key))}
    chart = _faceted(study, Chart(key, ACCEPTANCE, doubling=_grow_by_factors(values)), points, [key])
    chart.curves[:] = [curve for curve in chart.curves if len(curve.points) > 1]
    return chart


def charts(study: Study) -> dict[str, Callable[[], Chart]]:
    """Every kind of plot, by name. One that these runs have nothing for has no curves."""

    def of(points: Callable[[Entry], Points], *labels: str, **style: Any) -> Callable[[], Chart]:
        return lambda: _faceted(study, Chart(*labels, **style), points)  # type: ignore[arg-type]

    swept = [key for key in study.keys if any(is_number(entry.factors.get(key)) for entry in study.entries)]
    causes = _diagnosed("causes", lambda found: ((cause, found.causes()[0][cause]) for cause in CAUSES))
    calibration = _diagnosed("calibration", lambda found: ((r["score"], r["accepted"]) for r in found.calibration()))
    longest = max(len(sample.token_ids) or 1 for run in study.runs.values() for sample in run.samples)
    bucket = POSITION_BUCKET * (1 + (longest - 1) // (16 * POSITION_BUCKET))  # For at most 16 points.
    return {
        "comparison": of(lambda entry: [(0, entry.measure("acceptance"))], ACCEPTANCE, "", style="bars"),
        "speedup": of(lambda entry: [(0, entry.measure("speedup"))], MEASURES["speedup"], "", style="bars"),
        **{f"against_{key}": partial(_sweep, study, key) for key in swept},
        "likelihood": partial(_trade_off, study, "likelihood"),
        "score": partial(_trade_off, study, "score"),
        "by_depth": of(_drafted(Figures.by_depth), "depth", "share of rounds this deep", floor=0),
        "conditional": of(_drafted(lambda one: one.by_depth(True)), "depth", "conditional acceptance", floor=0),
        "by_position": of(_drafted(lambda one: one.by_position(bucket)), "position in the reply", ACCEPTANCE),
        "by_context": of(_drafted(Figures.by_context), "tokens of context", ACCEPTANCE, doubling=True),
        "choices": of(_choices, "seconds", "nodes in the chosen tree (1 is plain)"),
        "causes": of(causes, "share of rounds, by why they ended", "", style="stacks"),
        "by_nodes": of(_diagnosed("by_nodes", lambda found: found.by_nodes().items()), "nodes", ACCEPTANCE),
        "calibration": of(calibration, "the drafter's estimate", "share accepted", floor=0, diagonal=True),
    }
