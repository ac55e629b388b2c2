"""Held-out acceptance from the real decoder, by replaying corpus samples."""

from collections.abc import Callable, Sequence

import numpy as np

from jspec.build import build_decoder
from jspec.common.sharding import to_host
from jspec.core.settings import Settings
from jspec.data.corpus import CorpusSample
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.evaluation.metrics import acceptance_length
from jspec.evaluation.replay import replaying
from jspec.heads.head import Head
from jspec.models.model import Model
from jspec.training.packing import Rows, pack


class Validation:
    """Each sample's first reply stands for a recording, as it is one if the target wrote it."""

    def __init__(
        self, target: Model, samples: Sequence[CorpusSample], taps_in: Callable[[Rows], np.ndarray], length: int
    ):
        self._target, self._length = target, length
        self._samples = [sample for sample in samples if sample.spans[0][0] < length]
        self._features = [taps_in(pack([sample], length)) for sample in self._samples]

    def acceptance_length(self, head: Head) -> float | None:
        """With the default tree: depth 4, width 4 and 16 nodes."""
        ids = [sample.token_ids[: self._length].tolist() for sample in self._samples]
        spans = [sample.spans[0] for sample in self._samples]
        decoder = build_decoder(self._target, to_host(head).drafter()).replace(mesh=None)  # Each host on its own.
        engine = Engine(
            replaying(decoder, lambda key: (ids[int(key[0])], self._features[int(key[0])])),
            EngineConfig(batch_size=min(16, len(ids)), max_length=self._length),
        )
        prompts = [tokens[:start] for tokens, (start, _) in zip(ids, spans, strict=True)]
        return acceptance_length(
            engine.generate(prompts, [Settings(max_new_tokens=end - start, end_tokens=()) for start, end in spans])
        )
