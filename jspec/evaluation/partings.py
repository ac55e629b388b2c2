"""Where two runs on the same prompts part, sample by sample."""

import itertools
from collections.abc import Sequence
from typing import Any

from jspec.engine.requests import Sample
from jspec.evaluation.conversations import key_of, naming_columns
from jspec.evaluation.metrics import count_rounds

SHOWN_CHARACTERS = 16


def twins(ours: Sequence[Sample], theirs: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """The samples that both runs finished from the same tokens. The turns after a reply that differs are not."""
    by_key = {key_of(sample): sample for sample in theirs if sample.ok}
    pairs = ((sample, by_key.get(key_of(sample))) for sample in ours if sample.ok)
    return [(sample, twin) for sample, twin in pairs if twin and twin.prompt_ids == sample.prompt_ids]


def first_difference(ours: Sequence[Any], theirs: Sequence[Any]) -> int | None:
    """Where one is the start of the other, that is its length."""
    return next((index for index, (a, b) in enumerate(itertools.zip_longest(ours, theirs)) if a != b), None)


def partings(ours: Sequence[Sample], theirs: Sequence[Sample]) -> list[dict[str, Any]]:
    rows = []
    for pair in twins(ours, theirs):
        sample, twin = pair
        position, counts = first_difference(sample.token_ids, twin.token_ids), [count_rounds(one) for one in pair]
        first_round = first_difference(sample.rounds, twin.rounds) if sample.rounds and twin.rounds else None
        if position is not None or first_round is not None or counts[0] != counts[1]:
            row = naming_columns(sample) | {"our_rounds": counts[0], "their_rounds": counts[1]}
            rows.append(row | {"round": first_round, "position": position} | _around(sample, twin, position))
    return rows


def _around(ours: Sample, theirs: Sample, position: int | None) -> dict[str, Any]:
    """The text before the token at `position`, and each side's token and its text from there on."""
    if position is None:
        return dict.fromkeys(("before", "our_token", "our_text", "their_token", "their_text"))
    ends, texts = ours.token_ends or theirs.token_ends, [ours.text or "", theirs.text or ""]
    start = [0, *ends][position] if ends else first_difference(*texts)
    start = len(texts[0]) if start is None else start
    found: dict[str, Any] = {"before": texts[0][:start][-SHOWN_CHARACTERS:]}
    for side, sample, text in zip(("our", "their"), (ours, theirs), texts, strict=True):
        found[f"{side}_token"] = sample.token_ids[position] if position < len(sample.token_ids) else None
        found[f"{side}_text"] = text[start : start + SHOWN_CHARACTERS]
    return found
