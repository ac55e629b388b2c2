"""Read a run's diagnosis, as rows for pandas."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from jspec.common.errors import require
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import key_of, naming_columns
from jspec.evaluation.costs import RoundCosts
from jspec.evaluation.diagnose import CAUSES
from jspec.evaluation.metrics import require_same_prompts, round_positions
from jspec.evaluation.partings import twins
from jspec.evaluation.results import Results

Rows = list[dict[str, Any]]
PASSAGE_TOKENS = 32
# The columns of `rounds` and `nodes`. A cell's option with such a name gets the prefix cell_.
_COLUMNS = (
    "id", "turn", "sample_index", "category", "round", "position", "emitted", "cause", "token", "rank", "proposed_by",
    "target_prob", "node", "parent", "depth", "node_token", "score", "accepted",
)  # fmt: skip
FLAGS_FOR = {  # What a run needs for each of its findings.
    "causes": "--replay or --trace N, and no --diagnose off",
    "calibration": "--trace N, or --replay --diagnose all",
    "by_nodes": "--replay --diagnose all",
}


class Diagnosis:
    """Why a run's drafter failed, and what would help. Lists are rows for `pandas.DataFrame`. A method whose data the
    run lacks raises a `JspecError` that names the flag to add.

    Args:
        results: A run that was replayed or traced.
    """

    def __init__(self, results: Results):
        self.results = results

    def __repr__(self) -> str:
        return f"Diagnosis({self.results!r})"

    def _found(self, key: str) -> Any:
        found, what = self.results.findings.get(key), "figures for other trees" if key == "by_nodes" else key
        require(found, f"This run has no {what}. Run it again in a new folder, with a drafter and {FLAGS_FOR[key]}.")
        return found

    def causes(self, by: Literal["depth", "category"] | None = None) -> Rows:
        """The `rounds` counted, and the share that ended by each cause: in one row, or in one for each value of `by`.
        By depth, the first column is `emitted`: a round that ends at level n emits n tokens.
        """
        require(by in (None, "depth", "category"), f"by must be None, 'depth' or 'category', not {by!r}.")
        counts = defaultdict[Any, Counter[str]](Counter)
        for row in self._found("causes"):
            counts[by and row[by]][row["cause"]] += row["rounds"]
        column = "emitted" if by == "depth" else by
        return [
            ({column: value} if column else {})
            | {"rounds": own.total()}
            | {one: own[one] / own.total() for one in CAUSES}
            for value, own in sorted(counts.items(), key=lambda item: (item[0] is None, item[0]))
        ]

    def missed_tokens(self) -> Rows:
        """The 30 tokens that ended most rounds, with how many they ended by each cause."""
        self._found("causes")
        return self.results.findings["missed_tokens"]

    def calibration(self) -> Rows:
        """For each tenth of the range of chances, its `nodes`, their mean `score`, and the share `accepted`."""
        return self._found("calibration")

    def ceilings(self) -> dict[str, float]:
        """The acceptance length as `measured`, and as limits are lifted one after another, at the same depth and width.

        With `unlimited_nodes`, no candidate is dropped. With `perfect_choice`, the right nodes are expanded too. With
        `no_vocabulary_limit`, each token that the drafter cannot say is also guessed.
        """
        measured = self.by_nodes()[self.results.manifest["tree"]["nodes"]]
        require(self.results.findings["ceilings"], "Ceilings need a drafter that passes its `growth` to `grow`.")
        return {"measured": measured} | self.results.findings["ceilings"]

    def by_nodes(self) -> dict[int, float]:
        """The acceptance length of each budget of nodes, up to the run's own. It is what separate runs give under
        "beam" and "best_first". For merged drafters and other rules it is an estimate.
        """
        return dict(enumerate(self._found("by_nodes"), start=1))

    def fastest_trees(self, costs: RoundCosts) -> Rows:
        """For each batch size in `costs`, the `nodes` that would decode fastest there, and the `speedup` over plain."""
        lengths = self.by_nodes()
        require(costs.fits(self.results), f"These costs are for {costs.method}, and this run is of another method.")
        rows = []
        for size, seconds in costs.seconds.items():
            rates = {nodes: size * lengths[nodes] / time for nodes, time in seconds.items() if nodes in lengths}
            best = max(rates, key=rates.__getitem__)
            rows.append({
                "batch_size": size, "nodes": best, "acceptance_length": lengths[best],
                "tokens_per_second": rates[best], "speedup": rates[best] / rates[1],
            })  # fmt: skip
        return rows

    def rounds(self) -> Rows:
        """A row for each round: its `position` in the reply, the tokens `emitted`, its `cause`, and of the `token`
        that ended it the drafter's `rank`, the `target_prob` and which drafter it was `proposed_by`.
        """
        return [
            row | {"emitted": count, "cause": cause} | _of_token(sample, details, row["position"] + count - 1)
            for sample, details, rows in self._samples()
            for row, count, cause in zip(rows, sample.rounds, details["causes"], strict=True)
        ]

    def nodes(self) -> Rows:
        """A row for each node of the traced trees: its `parent`, `depth`, `node_token`, `score` and whether it was
        `accepted`. An accepted node also has the columns of `rounds` for the true `token` after it.
        """
        require(self.results.traces, "This run has no trees. Run it again in a new folder, with --trace N.")
        traces, found = {key_of(trace): trace["rounds"] for trace in self.results.traces}, []
        for sample, details, rows in self._samples():
            for row, tree in zip(rows, traces.get(key_of(sample), ()), strict=False):
                depths = {-1: -1}
                for node, (token, parent) in enumerate(zip(tree["tokens"], tree["parents"], strict=True)):
                    depths[node], accepted = depths[parent] + 1, node in tree["path"]
                    own = {"node": node, "parent": parent, "depth": depths[node], "node_token": token}
                    own |= {"score": tree["scores"][node], "accepted": accepted}
                    after = _of_token(sample, details, row["position"] + depths[node]) if accepted else {}
                    found.append(row | own | after)
        return found

    def _samples(self) -> Iterator[tuple[Sample, dict[str, Any], Rows]]:
        self._found("causes")
        require(self.results.details, "These results were loaded without their details. Load them with details=True.")
        samples = {key_of(sample): sample for sample in self.results.samples}
        cell = {f"cell_{key}" if key in _COLUMNS else key: one for key, one in self.results.cell.items()}
        for details in self.results.details:
            sample = samples[key_of(details)]
            shared = cell | naming_columns(sample) | {"category": sample.category}
            *starts, _ = round_positions(sample)
            yield sample, details, [shared | {"round": index, "position": at} for index, at in enumerate(starts)]

    def passages(self, other: Results, count: int = 5) -> Rows:
        """The `count` passages of 32 tokens where this run and `other` wrote the same and differ most in rounds, one
        from each sample at most. `ours` and `theirs` are the pieces of text that each side's rounds emitted there.
        """
        require_same_prompts(self.results.samples, other.samples)
        found = []
        for ours, twin in twins(self.results.samples, other.samples):
            if ours.round_count or twin.round_count:  # A server did not report the length of each round.
                continue
            same = np.cumprod([a == b for a, b in zip(ours.token_ids, twin.token_ids, strict=False)]).sum()
            extra = _share_of_a_round(twin)[:same] - _share_of_a_round(ours)[:same]
            sums = np.convolve(extra, np.ones(min(PASSAGE_TOKENS, same)), "valid") if same else np.zeros(1)
            start = int(np.abs(sums).argmax())
            if abs(sums[start]) > 1e-6:
                found.append((float(sums[start]), start, min(start + PASSAGE_TOKENS, same), ours, twin))
        return [
            naming_columns(ours)
            | {"position": start, "rounds_saved": saved}
            | {"ours": _pieces(ours, start, end), "theirs": _pieces(twin, start, end)}
            for saved, start, end, ours, twin in sorted(found, key=lambda one: -abs(one[0]))[:count]
        ]


def _of_token(sample: Sample, details: dict[str, Any], position: int) -> dict[str, Any]:
    logprobs = details["logprobs"]
    return {
        "token": sample.token_ids[position],
        "rank": details["ranks"][position - 1],  # The first token comes from prefill, and has none.
        "proposed_by": details["proposed_by"][position - 1],
        "target_prob": math.exp(logprobs[position]) if logprobs else None,
    }


def _share_of_a_round(sample: Sample) -> np.ndarray:
    counts = np.array([1, *sample.rounds])
    return np.repeat(1 / counts, counts)


def _pieces(sample: Sample, start: int, end: int) -> list[str]:
    spans = itertools.pairwise([0, *round_positions(sample)])
    return [piece for piece, (first, last) in zip(sample.pieces(), spans, strict=True) if first < end and last > start]
