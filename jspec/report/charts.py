"""What each plot shows, as numbers. `drawing` draws them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jspec.evaluation.estimates import LENGTH, SHARE, Estimate
from jspec.evaluation.findings import CAUSES
from jspec.evaluation.metrics import POSITION_BUCKET
from jspec.report.diagnosis import Diagnosis
from jspec.report.factors import CONDITIONS, DEFAULT, Factors, is_number
from jspec.report.study import MEASURES, Entry, Rounds, Study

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


def _by_depth(conditional: bool) -> Callable[[Entry], Points]:
    def points(entry: Entry) -> Points:
        def share(depth: int) -> Estimate | None:
            return entry.over_rounds(
                lambda one: (one.emitted > depth, one.emitted >= (depth if conditional else 0)), SHARE
            )

        return [(depth, share(depth)) for depth in range(1, max(one.emitted.max(initial=1) for one in entry.rounds))]

    return points


def _binned(start_of: Callable[[Rounds], np.ndarray]) -> Callable[[Entry], Points]:
    def points(entry: Entry) -> Points:
        starts = {id(one): start_of(one) for one in entry.rounds}

        def length(start: int) -> Estimate | None:
            return entry.over_rounds(lambda one: (one.emitted * (inside := starts[id(one)] == start), inside), LENGTH)

        found = np.unique(np.concatenate(list(starts.values()))).tolist()
        return [(start, length(start)) for start in found] if entry.factors["drafter"] != "none" else []

    return points


def _diagnosed(key: str, points: Callable[[Diagnosis], Iterable[tuple[Any, float]]]) -> Callable[[Entry], Points]:
    """From the entry's first seed, with no interval."""
    return lambda entry: (
        [(x, Estimate(y)) for x, y in points(Diagnosis(entry.runs[0]))] if entry.runs[0].findings.get(key) else []
    )


def _single(measure: str) -> Callable[[Entry], Points]:
    return lambda entry: [(0, entry.measure(measure))]


def _trade_off(study: Study, measure: str) -> Chart:
    def points(entry: Entry) -> Points:
        return [(acceptance, entry.measure(measure))] if (acceptance := entry.measure("acceptance")) else []

    settings = [key for key in study.keys if key not in (*CONDITIONS, *method_keys(study))]
    return _faceted(study, Chart(ACCEPTANCE, MEASURES[measure], floor=None), points, ["drafter", *settings])


def _sweep(study: Study, key: str) -> Chart:
    def points(entry: Entry) -> Points:
        return [(entry.factors[key], entry.measure("acceptance"))] if is_number(entry.factors.get(key)) else []

    values = [entry.factors[key] for entry in study.entries if is_number(entry.factors.get(key))]
    chart = _faceted(study, Chart(key, ACCEPTANCE, doubling=0 < 8 * min(values) <= max(values)), points, [key])
    chart.curves[:] = [curve for curve in chart.curves if len(curve.points) > 1]
    return chart


def charts(study: Study) -> dict[str, Callable[[], Chart]]:
    """Every kind of plot, by name. One that these runs have nothing for has no curves."""

    def of(points: Callable[[Entry], Points], *labels: str, **style: Any) -> Callable[[], Chart]:
        return lambda: _faceted(study, Chart(*labels, **style), points)  # type: ignore[arg-type]

    def sweep(key: str) -> Callable[[], Chart]:
        return lambda: _sweep(study, key)

    swept = [key for key in study.keys if any(is_number(entry.factors.get(key)) for entry in study.entries)]
    causes = _diagnosed("causes", lambda found: ((cause, found.causes()[0][cause]) for cause in CAUSES))
    calibration = _diagnosed("calibration", lambda found: ((r["score"], r["accepted"]) for r in found.calibration()))
    longest = max(int(rounds.position.max(initial=0)) for entry in study.entries for rounds in entry.rounds)
    size = POSITION_BUCKET * (1 + longest // (16 * POSITION_BUCKET))
    position = _binned(lambda rounds: rounds.position - rounds.position % size)
    context = _binned(lambda rounds: 2 ** np.log2(rounds.context).astype(int))
    return {
        "comparison": of(_single("acceptance"), ACCEPTANCE, "", style="bars"),
        "speedup": of(_single("speedup"), MEASURES["speedup"], "", style="bars"),
        **{f"against_{key}": sweep(key) for key in swept},
        "likelihood": lambda: _trade_off(study, "likelihood"),
        "score": lambda: _trade_off(study, "score"),
        "by_depth": of(_by_depth(False), "depth", "share of rounds this deep", floor=0),
        "conditional": of(_by_depth(True), "depth", "conditional acceptance", floor=0),
        "by_position": of(position, "position in the output", ACCEPTANCE),
        "by_context": of(context, "tokens of context", ACCEPTANCE, doubling=True),
        "causes": of(causes, "share of rounds, by why they ended", "", style="stacks"),
        "by_nodes": of(_diagnosed("by_nodes", lambda found: found.by_nodes().items()), "nodes", ACCEPTANCE),
        "calibration": of(calibration, "the drafter's estimate", "share accepted", floor=0, diagonal=True),
    }
