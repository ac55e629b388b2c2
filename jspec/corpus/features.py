"""Store the target's features for a corpus while it is written."""

import numpy as np

from jspec.core.protocols import Taps
from jspec.corpus.conversation import Writer
from jspec.data.turn import Reply
from jspec.hidden_states.store import FeatureStore


def storing_features(writer: Writer, store: FeatureStore, taps: Taps) -> Writer:
    """`writer`, which then stores its samples' features. The target runs only for those that no reply brought."""
    brought: list[tuple[list[int], np.ndarray]] = []
    reply: Reply | None = None
    try:
        while True:
            turn = writer.send(reply)  # type: ignore[arg-type]
            reply = yield turn
            if reply.features is not None:
                brought.append(([*turn.ids, *reply.ids], reply.features))
    except StopIteration as stop:
        written = stop.value
    for sample in written.samples:
        ids = sample.token_ids.tolist()  # It may end before its last reply does, as where that began to loop.
        found = next((features for text, features in brought if text[: len(ids)] == ids), None)
        if found is None:
            store.fill([ids], taps)
        else:
            store.put(ids, taps, found[: len(ids) - 1])
    return written
