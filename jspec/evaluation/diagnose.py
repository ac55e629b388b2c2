"""Add a diagnosis to a finished run: a row for each sample, and totals, from the stops of a `survey`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jspec.common.console import progress
from jspec.core.protocols import SampleKey
from jspec.core.settings import Settings
from jspec.decode import Decoder
from jspec.drafters.growth.following import UNSAYABLE
from jspec.engine.config import EngineConfig
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import key_of, naming_columns
from jspec.evaluation.measures import with_likelihood
from jspec.evaluation.replay import Lookup, recorded_taps
from jspec.evaluation.results import Results
from jspec.evaluation.survey import Stops, parts_of, survey
from jspec.hidden_states.local import LocalSource

CAUSES = ("depth", "pruned", "width", "vocabulary", "stop")
CALIBRATION_BINS, MISSED_TOKENS = 10, 30


def diagnosed(
    results: Results, decoder: Decoder, settings: Settings, config: EngineConfig, recorded: Lookup | None,
    everywhere: bool,
) -> Results:  # fmt: skip
    """A replay diagnoses every sample, from what is `recorded`. In a live run, the target rereads the traced ones."""
    traced = {key_of(trace) for trace in results.traces}
    samples = {key_of(one): one for one in results.samples if one.ok and one.rounds}
    samples = {key: sample for key, sample in samples.items() if recorded or key in traced}
    if not samples:
        return results
    if not recorded:
        samples = {key_of(one): one for one in with_likelihood(list(samples.values()), decoder, config)}

    def from_target(key: SampleKey) -> tuple[list[int], np.ndarray]:
        ids = samples[key].prompt_ids + samples[key].token_ids
        source = LocalSource(decoder.target, config.max_length, decoder.kernel)
        return ids, next(source.read([ids], recorded_taps(decoder)))

    findings, rows = Findings(decoder), {}
    with progress("Diagnosing", len(samples)) as update:
        lookup = recorded or from_target
        for sample, stops in survey(decoder, list(samples.values()), lookup, settings, config, everywhere):
            rows[key_of(sample)] = findings.add(sample, stops)
            update(len(rows))
    details = [rows[key] | {"logprobs": sample.logprobs} for key, sample in samples.items()]
    traces = [trace | {"causes": rows.get(key_of(trace), {}).get("causes")} for trace in results.traces]
    return replace(results, traces=traces, details=details, findings=findings.totals(traces))


class Findings:
    """Takes one sample at a time, so that a long run's stops are never all in memory."""

    def __init__(self, decoder: Decoder):
        self._decoder, self._shape = decoder, decoder.shape
        parts, names = parts_of(decoder.drafter), decoder.notes["drafter"]["name"].split("+")
        self._names = names if len(names) == len(parts) else [type(part).__name__ for part, _ in parts]
        self._causes, self._missed = Counter[tuple[Any, ...]](), Counter[tuple[int, str]]()
        self._tokens, self._rounds = 0, dict[str, Any]()  # The rounds that other trees would have taken.
        self._calibration = np.zeros((3, CALIBRATION_BINS))

    def add(self, sample: Sample, stops: Stops) -> dict[str, Any]:
        """Count a sample. Returns its row, with the cause of each round and the rank of each token of a round."""
        ranks: Any = stops.ranks
        if stops.path is not None:
            self._try_other_trees(stops)
            ranks = None if ranks is None else ranks[np.cumsum([0, *sample.rounds])[:-1]]
        row: dict[str, Any] = naming_columns(sample) | {"causes": [], "ranks": [], "proposed_by": []}
        last = 0
        for index, count in enumerate(sample.rounds):
            for level in range(count):
                known = ranks is not None and level < self._shape.levels
                of_parts = dict(enumerate(ranks[index, :, level].tolist() if known else ()))
                sayable = {part: rank for part, rank in of_parts.items() if rank != UNSAYABLE}
                row["ranks"].append(min(sayable.values(), default=UNSAYABLE) if known else None)
                proposers = (self._names[part] for part, rank in sayable.items() if rank < self._shape.width)
                row["proposed_by"].append("+".join(proposers) or None)
            last += count
            cause = "stop" if index == len(sample.rounds) - 1 else self._cause(count, row["ranks"][-1])
            row["causes"].append(cause)
            self._causes[sample.category, count, cause] += 1
            if cause != "stop" and count <= self._shape.levels:
                self._missed[sample.token_ids[last], cause] += 1
        return row

    def _cause(self, count: int, rank: int | None) -> str:
        if count > self._shape.levels:
            return "depth" if self._shape.levels == self._shape.depth else "pruned"  # Too few nodes to go deeper.
        # With no ranks, the tree is all that the drafter is known to have proposed.
        return "width" if rank is None or rank >= self._shape.width else "vocabulary" if rank == UNSAYABLE else "pruned"

    def _try_other_trees(self, stops: Any) -> None:
        places = np.argsort(np.argsort(-stops.scores, axis=1, kind="stable"), axis=1)
        needed = np.where(stops.path > 0, 1 + np.take_along_axis(places, stops.path, axis=1), np.inf)
        reaches = {"by_nodes": _leading(needed[:, None] <= np.arange(1, self._shape.nodes + 1)[:, None])}
        if stops.ranks is not None:
            is_unsayable = stops.ranks == UNSAYABLE
            proposed = (~is_unsayable & (stops.ranks < self._shape.width)).any(axis=1)
            perfect = _leading(proposed)
            reaches["unlimited_nodes"] = perfect if stops.unlimited is None else stops.unlimited
            reaches["perfect_choice"] = perfect
            reaches["no_vocabulary_limit"] = _leading(proposed | is_unsayable.all(axis=1))
        self._tokens += len(needed)
        for name, reach in reaches.items():
            self._rounds[name] = self._rounds.get(name, 0) + _rounds_needed(reach.reshape(len(reach), -1))
        accepted = np.zeros(stops.scores.shape, bool)
        np.put_along_axis(accepted, stops.path, True, axis=1)
        whole = slice(max(len(needed) - self._shape.levels + 1, 0))  # Later trees reach past the end of the text.
        self._calibration += calibration_sums(stops.scores[whole, 1:], accepted[whole, 1:])

    def totals(self, traces: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        tokenizer = self._decoder.target.origin.tokenizer
        by_token = Counter[int]()
        for (token, _), count in self._missed.items():
            by_token[token] += count
        missed = [
            {"token": token, "text": tokenizer.piece(token) if tokenizer else None, "rounds": count}
            | {cause: self._missed[token, cause] for cause in ("pruned", "width", "vocabulary")}
            for token, count in sorted(by_token.items(), key=lambda item: (-item[1], item[0]))[:MISSED_TOKENS]
        ]
        causes = [
            {"category": category, "depth": depth, "cause": cause, "rounds": count}
            for (category, depth, cause), count in sorted(self._causes.items(), key=str)
        ]
        found: dict[str, Any] = {"causes": causes, "missed_tokens": missed}
        sums = self._calibration if self._rounds else sum(map(_of_trace, traces), self._calibration)
        if sums.any():
            found["calibration"] = [
                {"score": score / nodes, "accepted": accepted / nodes, "nodes": int(nodes)}
                for nodes, score, accepted in sums.T.tolist()
                if nodes
            ]
        if self._rounds:
            lengths = {name: (self._tokens / rounds).tolist() for name, rounds in self._rounds.items()}
            found["by_nodes"] = lengths.pop("by_nodes")
            found["by_nodes_is_exact"] = self._decoder.drafter.trees_nest(self._shape)
            found["ceilings"] = {name: length for name, (length,) in lengths.items()}
        return found


def _leading(flags: np.ndarray) -> np.ndarray:
    """How many are true before the first that is false, along the last axis."""
    return np.cumprod(flags, axis=-1).sum(axis=-1)


def _rounds_needed(reach: np.ndarray) -> np.ndarray:
    """The rounds that each column takes to cross the text, where a round at position p accepts `reach[p]` tokens."""
    columns = np.arange(reach.shape[1])
    at, rounds = np.zeros_like(columns), np.zeros_like(columns)
    while (going := at < len(reach)).any():
        rounds += going
        at += 1 + reach[np.minimum(at, len(reach) - 1), columns]
    return rounds


def calibration_sums(scores: np.ndarray, accepted: np.ndarray) -> np.ndarray:
    """For each bin of chances: its nodes, the sum of their chances, and how many were accepted."""
    used = scores > -np.inf
    chances = np.exp(np.minimum(scores[used], 0))
    bins = np.minimum(chances * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return np.array([np.bincount(bins, weights, CALIBRATION_BINS) for weights in (None, chances, accepted[used])])


def _of_trace(trace: Mapping[str, Any]) -> np.ndarray:
    rounds: Sequence[Any] = trace["rounds"][:-1]  # The last was cut short by the stop.
    nodes = [(one["scores"][node], node in one["path"]) for one in rounds for node in range(1, len(one["scores"]))]
    scores = np.array([-np.inf if score is None else score for score, _ in nodes], float)
    return calibration_sums(scores, np.array([accepted for _, accepted in nodes], bool))
