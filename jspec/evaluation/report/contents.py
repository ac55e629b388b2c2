"""What a report says: its tables, figures, cautions and the data of its viewer."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jspec.evaluation import plots
from jspec.evaluation.results import Results
from jspec.evaluation.tables import Cell, Table
from jspec.storage.identity import digest

Runs = Mapping[str, Results]
SHOWN_SAMPLES = 6


def labelled(runs: Runs) -> dict[str, Results]:
    return {name if run.lossless else f"{name} (lossy)": run for name, run in runs.items()}


def _percent(share: float | None) -> Cell:
    return None if share is None else f"{share:.0%}"


def headline(runs: Runs) -> Table:
    header = ["method", "acceptance length", "95% interval", "tokens/s", "decode tokens/s", "speed-up", "same as plain"]
    header += ["experts per round", "prompts cut"]
    rows = []
    for name, run in runs.items():
        summary = run.summary
        interval = summary["acceptance_interval"]
        rates = [summary[key] for key in ("tokens_per_second", "decode_tokens_per_second", "speedup")]
        acceptance = summary["acceptance_length"] or "no rounds"
        rows.append(
            [
                name,
                acceptance,
                interval and "{:.3f} to {:.3f}".format(*interval),
                *rates,
                _percent(summary["identical_share"]),
                summary["experts_per_round"],
                summary["truncated_samples"] or None,
            ]
        )
    return Table("Results", header, rows).without_empty_columns()


def _details(runs: Runs) -> Table:
    header = ["method", "mean per prompt", "looping outputs", "without loops", "samples", "failed", "rounds"]
    rows: list[list[Cell]] = [
        [
            name,
            s["acceptance_per_prompt"],
            _percent(s["looping_share"]),
            s["acceptance_without_loops"],
            s["samples"],
            s["errors"] + s["cancelled"],
            s["rounds"],
        ]
        for name, s in ((name, run.summary) for name, run in runs.items())
    ]
    return Table("Other averages, and what was counted", header, rows)


def _breakdown(runs: Runs, key: str, title: str) -> Table:
    parts = {name: run.summary[key] or {} for name, run in runs.items()}
    columns = list(dict.fromkeys(column for part in parts.values() for column in part))
    rows = [[name, *(part.get(column) for column in columns)] for name, part in parts.items() if part]
    return Table(title, ["method", *columns], rows)


def stages(runs: Runs) -> Table:
    names, rows = ("draft", "verify", "accept", "gather"), []
    for name, run in runs.items():
        # Results that have only `round_seconds` count accepting as part of verifying.
        if seconds := run.summary["stage_seconds"] or run.summary["round_seconds"]:
            milliseconds = [seconds.get(stage) and 1000 * seconds[stage] for stage in names]
            rows.append([name, *milliseconds, run.summary["plain_steps_per_round"]])
    return Table("Milliseconds in a round", ["method", *names, "cost in plain steps"], rows).without_empty_columns()


def _differences(runs: Runs) -> Table:
    """Each method against the next best among those that had the same prompts."""
    groups = defaultdict(list)
    for name, run in runs.items():
        if run.acceptance_length is not None:
            groups[digest([(str(s.id), s.prompt_ids) for s in run.samples if s.turn == 0])].append(name)
    rows: list[list[Cell]] = []
    for names in groups.values():
        for better, worse in itertools.pairwise(sorted(names, key=lambda name: -(runs[name].acceptance_length or 0))):
            difference = runs[better].minus(runs[worse])
            rows.append([better, worse, difference.value, *(difference.interval or (None, None))])
    return Table(
        "Paired differences in acceptance length, with 95% intervals",
        ["method", "against", "difference", "low", "high"],
        rows,
    )


def tables(runs: Runs) -> dict[str, Table]:
    found = {
        "results": headline(runs),
        "differences": _differences(runs),
        "groups": _breakdown(runs, "by_group", "Acceptance length by Spec-Bench group"),
        "categories": _breakdown(runs, "by_category", "Acceptance length by category"),
        "round": stages(runs),
        "details": _details(runs),
    }
    return {name: table for name, table in found.items() if table.rows}


def comparison(runs: Runs) -> Any:
    summaries = [run.summary for run in runs.values()]
    columns = {"acceptance length": [summary["acceptance_length"] for summary in summaries]}
    if any(speeds := [summary["decode_tokens_per_second"] for summary in summaries]):
        columns["decode tokens per second"] = speeds
    return plots.bars(list(runs), columns, [summary["acceptance_interval"] for summary in summaries])


def _sweeps(runs: Runs) -> dict[str, Any]:
    """Acceptance against each number that an experiment swept, with a line per setting of the rest."""
    figures = {}
    cells = [(run.cell, run) for run in runs.values() if run.acceptance_length]
    for key in dict.fromkeys(key for cell, _ in cells for key, value in cell.items() if type(value) in (int, float)):
        series = defaultdict(list)
        for cell, run in cells:
            if type(cell.get(key)) in (int, float):
                rest = ", ".join(f"{name} {value}" for name, value in cell.items() if name != key)
                series[rest + ("" if run.lossless else " (lossy)")].append((cell[key], run.acceptance_length))
        curves = {name: tuple(zip(*sorted(points), strict=True)) for name, points in series.items() if len(points) > 1}
        if curves:
            figures[f"against_{key}"] = plots.lines(curves, key, "acceptance length")
    return figures


def figures(runs: Runs) -> dict[str, Any]:
    found = {"comparison": comparison(runs), **_sweeps(runs)}
    drafted = {name: run.summary for name, run in runs.items() if run.summary["by_depth"]}
    if drafted:
        depths = {name: (range(1, len(s["by_depth"]) + 1), s["by_depth"]) for name, s in drafted.items()}
        places = {
            name: (list(map(int, s["by_position"])), list(s["by_position"].values())) for name, s in drafted.items()
        }
        found["by_depth"] = plots.lines(depths, "depth", "share of rounds that accept a node this deep", floor=0)
        found["by_position"] = plots.lines(places, "position in the output", "acceptance length")
    chosen = {
        name: ([c["at"] for c in run.choices], [c["shape"]["nodes"] for c in run.choices])
        for name, run in runs.items()
        if run.choices
    }
    if chosen:
        found["choices"] = plots.lines(chosen, "seconds", "nodes in the chosen tree (1 is plain)")
    return found


def notes(runs: Runs) -> list[str]:
    found = []
    for name, run in runs.items():
        if not run.lossless:
            found.append(f"{name}: this verifier changes the output distribution, so its acceptance does not compare.")
        if seen := run.manifest["in_training_corpus"]:
            found.append(f"{name}: {len(seen)} of the prompts are in the drafter's corpus.")
        if failed := run.summary["errors"] + run.summary["cancelled"]:
            found.append(f"{name}: {failed} samples failed or were cancelled, and are left out.")
    return found


def viewer_data(runs: Runs) -> list[dict[str, Any]]:
    """For each run, its traced samples and then a few others, with their text split by round."""
    data = []
    for name, run in runs.items():
        traces = {(str(trace["id"]), trace["turn"]): trace for trace in run.traces}
        good = [sample for sample in run.samples if sample.ok]
        spread = {
            (str(sample.id), sample.turn) for sample in good[:: max(1, len(good) // SHOWN_SAMPLES)][:SHOWN_SAMPLES]
        }
        samples = [
            {"title": f"{sample.id}, turn {sample.turn + 1}" + (" (traced)" if key in traces else ""),
             "rounds": [1, *sample.rounds], "pieces": sample.pieces(), "trace": traces.get(key)}
            for sample in good
            if (key := (str(sample.id), sample.turn)) in traces or key in spread
        ]  # fmt: skip
        data.append({"name": name, "samples": sorted(samples, key=lambda sample: sample["trace"] is None)})
    return data
