"""A report's plain tables, its cautions and the data of its viewer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jspec.common.errors import require
from jspec.evaluation.conversations import in_words, key_of
from jspec.evaluation.costs import RoundCosts
from jspec.evaluation.estimates import Estimate
from jspec.evaluation.metrics import heading
from jspec.evaluation.results import Results
from jspec.evaluation.tables import Cell, Table
from jspec.report.diagnosis import FLAGS_FOR, Diagnosis, Rows
from jspec.report.factors import CONDITIONS, words
from jspec.report.study import MEASURES, Entry, Runs, Study

SHOWN_SAMPLES, SHOWN_TOKENS, SHOWN_PAIRS = 6, 10, 3


def labelled(runs: Runs) -> dict[str, Results]:
    """The runs under the labels that their report has."""
    return Study(runs).names()


def _figures(run: Results, *keys: str) -> dict[str, Cell]:
    found = {key: run.summary[key] for key in keys}
    shares = {key: f"{value:.0%}" for key, value in found.items() if key.endswith("_share") and value is not None}
    return {heading(key): value for key, value in (found | shares).items()}


def headline(runs: Runs) -> Table:
    has_budget = any("node_budget" in run.manifest.get("tree", {}) for run in runs.values())

    def row(name: str, run: Results) -> dict[str, Cell]:
        return {
            "method": name,
            heading("acceptance_length"): run.summary["acceptance_length"] or "no rounds",
            "95% interval": _range(run.summary["acceptance_interval"]),
            **_figures(run, "tokens_per_second", "decode_tokens_per_second", "speedup"),
            "speed interval": _speed_interval(run.summary),
            **_figures(run, "identical_share", "experts_per_round", *["nodes_per_round"] * has_budget),
            heading("truncated_samples"): run.summary["truncated_samples"] or None,
            **_figures(run, "log_likelihood", "plain_log_likelihood", "score", "plain_score"),
        }

    return Table.of("Results", [row(name, run) for name, run in runs.items()]).without_empty_columns()


def _range(interval: Sequence[float] | None) -> Cell:
    return "{:.3f} to {:.3f}".format(*interval) if interval else None


def _speed_interval(summary: Mapping[str, Any]) -> Cell:
    """That of the speed-up, or with no baseline that of the tokens per second."""
    intervals = summary["speed_intervals"] or {}
    if interval := intervals.get("speedup") or intervals.get("tokens_per_second"):
        return "{:.2f} to {:.2f}".format(*interval) + ", noisy" * summary["noisy"]
    return "timed once" if summary["speedup"] and summary["manifest"]["drafter"]["name"] != "none" else None


def with_factors(table: Table, study: Study) -> Table:
    """The results table for a program to read: it gains the interval's ends, a column for each factor, and the folder
    or the name that each run was given by.
    """
    keys = list(dict.fromkeys([*study.keys, "seed", "run"]))
    rows = [
        [*row, *(run.summary["acceptance_interval"] or (None, None)), *map(own.get, keys)]
        for row, (name, run) in zip(table.rows, study.runs.items(), strict=True)
        for own in [study.factors[name] | {"seed": run.cell.get("seed", run.manifest["settings"]["seed"]), "run": name}]
    ]
    return Table(table.title, [*table.header, "low", "high", *keys], rows)


def _details(runs: Runs) -> Table:
    keys = "acceptance_per_prompt", "looping_share", "acceptance_without_loops", "samples", "errors", "cancelled"
    rows = [{"method": name} | _figures(run, *keys, "rounds") for name, run in runs.items()]
    return Table.of("Other averages, and what was counted", rows)


def _breakdown(runs: Runs, key: str, title: str) -> Table:
    parts = {name: run.summary[key] or {} for name, run in runs.items()}
    columns = list(dict.fromkeys(column for part in parts.values() for column in part))
    rows = [[name, *(part.get(column) for column in columns)] for name, part in parts.items() if part]
    return Table(title, ["method", *columns], rows)


def by_context(runs: Runs) -> Table:
    rows = [
        {"method": name, "tokens of context": f"{int(start):,} to {2 * int(start) - 1:,}"}
        | {"rounds": run.summary["rounds_by_context"][start], heading("acceptance_length"): length}
        | {"95% interval": _range(run.summary["intervals_by_context"][start])}
        for name, run in runs.items()
        if run.manifest["drafter"]["name"] != "none"
        for start, length in (run.summary["by_context"] or {}).items()
    ]
    return Table.of("Acceptance length by context length", rows).without_empty_columns()


def speed_bench(runs: Runs) -> Table:
    def row(name: str, category: str, per_prompt: Cell, theirs: Cell, interval: Cell = None) -> dict[str, Cell]:
        figures = {heading("acceptance_per_prompt"): per_prompt, heading("speed_bench_length"): theirs}
        return {"method": name, "category": category} | figures | {"95% interval": interval}

    rows = []
    for name, summary in ((name, run.summary) for name, run in runs.items() if run.summary["speed_bench_length"]):
        for category, length in sorted(summary["speed_bench_by_category"].items()):
            rows.append(row(name, category, summary["per_prompt_by_category"].get(category), length))
        overall = summary["acceptance_per_prompt"], summary["speed_bench_length"]
        rows.append(row(name, "all", *overall, _range(summary["speed_bench_interval"])))
    return Table.of("SPEED-Bench length is the figure to compare with published ones", rows).without_empty_columns()


def stages(runs: Runs) -> Table:
    names, rows = ("draft", "verify", "accept", "gather"), []
    for name, run in runs.items():
        if seconds := run.summary["stage_seconds"]:
            milliseconds = [seconds.get(stage) and 1000 * seconds[stage] for stage in names]
            rows.append([name, *milliseconds, run.summary["plain_steps_per_round"]])
    header = ["method", *names, heading("plain_steps_per_round")]
    return Table("Milliseconds in a round", header, rows).without_empty_columns()


def ends(estimate: Estimate | None) -> list[Cell]:
    return [estimate.value, *(estimate.interval or (None, None))] if estimate else [None] * 3


def _differences(study: Study, pairs: Sequence[tuple[Entry, Entry]]) -> Table:
    measures, own = ("acceptance", "likelihood", "score"), [key for key in study.keys if key not in CONDITIONS]
    found = {entry: [entry.measure(name) for name in measures] for entry in {entry for pair in pairs for entry in pair}}
    rows: list[list[Cell]] = []
    for ours, theirs in pairs:
        differences = [a - b if a and b else None for a, b in zip(found[ours], found[theirs], strict=True)]
        apart = ours.conditions != theirs.conditions  # Only if the user's baseline asks for that.
        names = [study.label(entry, None if apart else own) for entry in (ours, theirs)]
        at = None if apart else words(ours.conditions) or None
        rows.append([*names, *ends(differences[0]), at, *ends(differences[1]), *ends(differences[2])])
    header = ["method", "against", "difference", "low", "high", "at"]
    header += [f"{MEASURES[measure]}{end}" for measure in measures[1:] for end in ("", " low", " high")]
    return Table("Paired differences in acceptance length, with 95% intervals", header, rows).without_empty_columns()


def tables(runs: Runs, study: Study, pairs: Sequence[tuple[Entry, Entry]]) -> dict[str, Table]:
    return {
        "results": headline(runs),
        "differences": _differences(study, pairs),
        "groups": _breakdown(runs, "by_group", "Acceptance length by Spec-Bench group"),
        "categories": _breakdown(runs, "by_category", "Acceptance length by category"),
        "speed_bench": speed_bench(runs),
        "by_context": by_context(runs),
        "round": stages(runs),
        "details": _details(runs),
    }


def diagnosis_tables(runs: Runs, costs: RoundCosts | None) -> dict[str, Table]:
    def table(title: str, key: str, ask: Callable[[Diagnosis], Rows]) -> Table:
        having = {name: run for name, run in runs.items() if run.findings.get(key)}
        rows = [{"method": name} | row for name, run in having.items() for row in ask(Diagnosis(run))]
        return Table.of(title, [{heading(key): value for key, value in row.items()} for row in rows])

    def budgets(found: Diagnosis) -> Rows:
        exact = "yes" if found.results.findings["by_nodes_is_exact"] else "no, an estimate"
        return [{"nodes": n, "acceptance length": one, "exact": exact} for n, one in found.by_nodes().items()]

    def missed(found: Diagnosis) -> Rows:
        return [row | {"text": row["text"] and repr(row["text"])} for row in found.missed_tokens()[:SHOWN_TOKENS]]

    found = {
        "causes": table("Why rounds ended", "causes", lambda one: one.causes()),
        "ceilings": table("Ceilings of the acceptance length", "ceilings", lambda one: [one.ceilings()]),
        "causes_by_depth": table("Why rounds ended, by depth", "causes", lambda one: one.causes("depth")),
        "causes_by_category": table("Why rounds ended, by category", "causes", lambda one: one.causes("category")),
        "missed_tokens": table("The tokens most often missed", "causes", missed),
        "by_nodes": table("Acceptance length of smaller trees", "by_nodes", budgets),
    }
    if costs is not None:
        require(found["by_nodes"].rows, "The fastest tree needs a run that was made with --replay --diagnose all.")
        found["fastest"] = table(
            f"The fastest tree on {costs.device}",
            "by_nodes",
            lambda one: one.fastest_trees(costs) if costs.fits(one.results) else [],
        )
        require(found["fastest"].rows, f"These costs are for {costs.method}, and no diagnosed run is of that method.")
    return found


def hints(runs: Runs) -> list[str]:
    """What was left out, with the flags that would add it."""
    drafted = [run for run in runs.values() if run.manifest["drafter"]["name"] != "none" and not run.server]
    wanted = {"causes": "To see why rounds end", "by_nodes": "For ceilings and every smaller budget of nodes"}
    missing = [key for key in wanted if drafted and not any(key in run.findings for run in drafted)]
    return [f"{wanted[key]}, run in a new folder with {FLAGS_FOR[key]}." for key in missing]


def passages(study: Study, pairs: Sequence[tuple[Entry, Entry]]) -> list[dict[str, Any]]:
    found = []
    for ours, theirs in pairs[:SHOWN_PAIRS]:
        asked = [[one.prompt_ids for one in entry.runs[0].samples if one.turn == 0] for entry in (ours, theirs)]
        if asked[0] == asked[1] and (rows := Diagnosis(ours.runs[0]).passages(theirs.runs[0], 3)):
            found.append({"ours": study.label(ours), "theirs": study.label(theirs), "rows": rows})
    return found


def notes(runs: Runs) -> list[str]:
    found = []
    if (sets := len({run.manifest["prompts"]["digest"] for run in runs.values()})) > 1:
        found.append(f"These runs are on {sets} different sets of prompts. Only those on the same set are paired.")
    for name, run in runs.items():
        if run.server:
            if run.summary["by_depth"] is None:
                found.append(
                    f"{name}: the server did not report each round, so there are no figures by depth or position."
                )
        elif run.lossless is None:
            found.append(f"{name}: this verifier does not say that it keeps the output distribution.")
        elif not run.lossless:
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
        traces, good = {key_of(trace): trace for trace in run.traces}, [one for one in run.samples if one.ok]
        good = [sample for sample in good if not sample.round_count]  # Those have no rounds to show.
        spread = {key_of(sample) for sample in good[:: max(1, len(good) // SHOWN_SAMPLES)][:SHOWN_SAMPLES]}
        samples = [
            {"title": f"{in_words(sample.id, sample.sample_index)}, turn {sample.turn + 1}"
                + " (traced)" * (key in traces),
             "rounds": [1, *sample.rounds], "pieces": sample.pieces(), "trace": traces.get(key)}
            for sample in good
            if (key := key_of(sample)) in traces or key in spread
        ]  # fmt: skip
        data.append({"name": name, "samples": sorted(samples, key=lambda sample: sample["trace"] is None)})
    return [run for run in data if run["samples"]]
