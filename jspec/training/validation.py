"""Held-out acceptance from the real decoder, by replaying corpus samples."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.build import build_decoder
from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.common.pytrees import Notes
from jspec.core.settings import Settings
from jspec.data.sample import CorpusSample
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.requests import Sample
from jspec.evaluation.metrics import acceptance_length
from jspec.evaluation.replay import replaying
from jspec.heads.files import write_head
from jspec.heads.head import Head
from jspec.models.outline import Outline
from jspec.models.weights import cast
from jspec.storage.files import read_json
from jspec.training.config import TrainConfig
from jspec.training.hosts import is_first_host
from jspec.training.packing import Rows, pack

BEST_FOLDER = "best"


class Validation:
    """Each sample's first reply stands for a recording, as it is one if the target wrote it."""

    def __init__(
        self, target: Outline, samples: Sequence[CorpusSample], taps_in: Callable[[Rows], np.ndarray], length: int,
        config: TrainConfig,
    ):  # fmt: skip
        self._target, self._length, self._tree = target, length, config.validation_tree()
        self.samples = [sample for sample in samples if sample.spans and 0 < sample.spans[0][0] < length - 1]
        require(self.samples, f"No held-out reply begins within the row_length of {length}. Raise it.")
        if left_out := len(samples) - len(self.samples):
            warn(f"{left_out} held-out samples are not measured, since their replies begin past the row_length.")
        self._features = [taps_in(pack([one], length))[: len(one.token_ids)].copy() for one in self.samples]

    def acceptance_length(self, head: Head) -> float | None:
        return acceptance_length(self.replayed(head))

    def replayed(self, head: Head) -> list[Sample]:
        """The rounds of each of `samples`, with its place as its id. `head` is whole on this host."""
        ids = [sample.token_ids[: self._length].tolist() for sample in self.samples]
        spans = [sample.spans[0] for sample in self.samples]
        drafter = cast(head, self._target.dtype).drafter()
        decoder = build_decoder(self._target, drafter, **self._tree).replace(mesh=None)  # Each host on its own.
        engine = Engine(
            replaying(decoder, lambda key: (ids[int(key[0])], self._features[int(key[0])])),
            EngineConfig(batch_size=min(16, len(ids)), max_length=self._length),
        )
        requests = [
            engine.submit(tokens[:start], Settings(max_new_tokens=end - start, end_tokens=()), id=index)
            for index, (tokens, (start, end)) in enumerate(zip(ids, spans, strict=True))
        ]
        while engine.busy:
            engine.step()
        return [request.sample() for request in requests]


class Scores:
    """Held-out acceptance over a run. The head with the highest is kept in `folder`, if there is one."""

    def __init__(self, folder: Path | None, notes: Callable[[], Notes], earlier: Sequence[dict]):
        self._folder, self._notes = folder and folder / BEST_FOLDER, notes
        self._by_step = {row["step"]: row["acceptance_length"] for row in earlier if row.get("acceptance_length")}
        # After a kill the stored head may be from a later step than the checkpoint. It is still the best so far.
        stored = self._folder and self._folder / "config.json"
        self._best = read_json(stored)["jspec"]["validation"] if stored and stored.exists() else None

    def add(self, step: int, score: float | None, head: Head) -> None:
        say(f"Step {step}: held-out acceptance length {score or math.nan:.3f}.")
        if score is None:
            return
        self._by_step[step] = score
        if self._best is None or score > self._best["acceptance_length"]:
            self._best = {"step": step, "acceptance_length": score}
            if self._folder is not None and is_first_host():
                head = jax.tree.map(jnp.asarray, head)
                head.finish()
                head.notes = nnx.static(Notes(self._notes(), validation=self._best))
                write_head(head, self._folder)

    def conclude(self) -> None:
        if 0 not in self._by_step or len(self._by_step) < 2 or self._best is None:
            return
        first, last = self._by_step[0], self._by_step[max(self._by_step)]
        best = f"The best was {self._best['acceptance_length']:.3f}, at step {self._best['step']}"
        best += f", and is in {self._folder}." if self._folder else "."
        if last < first:
            warn(
                f"The head ended worse than it began: held-out acceptance fell from {first:.3f} to {last:.3f}. {best} "
                "Try a lower learning_rate, or more data."
            )
        else:
            say(f"Held-out acceptance went from {first:.3f} to {last:.3f}. {best}")
