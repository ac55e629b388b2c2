"""A report's account of why drafters failed."""

from collections.abc import Callable, Sequence
from typing import Any

from jspec.common.errors import require
from jspec.evaluation.costs import RoundCosts
from jspec.evaluation.metrics import heading
from jspec.evaluation.tables import Table
from jspec.report.diagnosis import FLAGS_FOR, Diagnosis, Rows
from jspec.report.study import Entry, Runs, Study

SHOWN_TOKENS, SHOWN_PAIRS = 10, 3


def tables(runs: Runs, costs: RoundCosts | None) -> dict[str, Table]:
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
    drafted = [run for run in runs.values() if run.manifest["drafter"]["name"] != "none"]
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
