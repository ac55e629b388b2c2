"""A server's results beside those of a local run: how far they agree, and where they part."""

from collections.abc import Iterator
from typing import Any

from jspec.core.protocols import SampleKey
from jspec.evaluation.conversations import in_words, key_of
from jspec.evaluation.estimates import Estimate
from jspec.evaluation.partings import partings, twins
from jspec.evaluation.tables import Cell, Table
from jspec.report.contents import ends
from jspec.report.factors import CONDITIONS, words
from jspec.report.study import Entry, Study


def tables(study: Study) -> dict[str, Table]:
    agreement, parted = [], []
    for served, local in _pairs(study):
        own = [key for key in study.keys if key not in CONDITIONS]
        names: dict[str, Cell] = {"server": study.label(served, own), "local run": study.label(local, own)}
        names["at"] = words(served.conditions) or None
        ours, theirs = _acceptance(served, local), _acceptance(local, served)
        row = names | {"on the server": ours and ours.value, "locally": theirs and theirs.value}
        row |= zip(("difference", "low", "high"), ends(ours - theirs if ours and theirs else None), strict=True)
        if not served.runs[0].manifest["settings"]["temperature"]:  # A server samples with its own random numbers.
            samples = served.runs[0].samples, local.runs[0].samples
            rows, count = partings(*samples), len(twins(*samples))
            same_tokens = count - sum(one["position"] is not None for one in rows)
            row |= {"same tokens": f"{same_tokens} of {count}", "and rounds": f"{count - len(rows)} of {count}"}
            parted += [names | _in_words(one) for one in rows]
        agreement.append(row)
    if len(agreement) == 1:  # The first table names the two runs.
        parted = [row | dict.fromkeys(names) for row in parted]
    found = {
        "servers": Table.of("Acceptance length on a server and locally, paired, with 95% intervals", agreement),
        "partings": Table.of("Where the server and the local run part", parted),
    }
    return {name: table.without_empty_columns() for name, table in found.items() if table.rows}


def notes(study: Study) -> list[str]:
    """Why a server has no local run to be paired with, or why the two may differ."""
    found, local = [], [entry for entry in study.entries if not entry.is_served]
    for served in (entry for entry in study.entries if entry.is_served and local and not study.local_twins(entry)):
        changes = [[k for k, v in served.conditions.items() if one.conditions.get(k, v) != v] for one in local]
        fewest = min(changes, key=len)
        found.append(f"{study.label(served)} is paired with no local run: none has its {', '.join(fewest)}.")
    for served, twin in _pairs(study):
        if not (tree := served.runs[0].manifest["tree"]).items() <= twin.runs[0].manifest["tree"].items():
            found.append(f"{study.label(served)} drafts with {words(tree)}, and {study.label(twin)} has another tree.")
        if left_out := len(_finished(served) ^ _finished(twin)):
            found.append(f"{study.label(served)} is paired without the {left_out} samples that only one run finished.")
    return found


def _finished(entry: Entry) -> set[SampleKey]:
    return {*map(key_of, entry.figures.samples)}


def _acceptance(entry: Entry, other: Entry) -> Estimate | None:
    """On the samples that both finished. A server with a short context fails just the long prompts."""
    finished = _finished(other)
    shared = entry.figures.split(lambda sample: key_of(sample) in finished).get(True)
    return shared.acceptance_length() if shared else None


def _pairs(study: Study) -> Iterator[tuple[Entry, Entry]]:
    return ((served, local) for served in study.entries if served.is_served for local in study.local_twins(served))


def _in_words(row: dict[str, Any]) -> dict[str, Cell]:
    """Turns, rounds and tokens count from 1, as in the rest of the report."""

    def wrote(side: str) -> str | None:
        if row["position"] is None:
            return None
        token, text = row[f"{side}_token"], row[f"{side}_text"]
        return "nothing more" if token is None else f"{text!r} (id {token})"

    return {
        "prompt": in_words(row["id"], row["sample_index"]),
        "turn": row["turn"] + 1,
        "server's rounds": row["our_rounds"],
        "local rounds": row["their_rounds"],
        "first other round": None if row["round"] is None else row["round"] + 1,
        "first other token": "none" if row["position"] is None else row["position"] + 1,
        "after": row["before"] and repr(row["before"]),
        "the server wrote": wrote("our"),
        "jspec wrote": wrote("their"),
    }
