"""What training and replay ask of whatever gives them the target's hidden states."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from jspec.core.protocols import Taps
from jspec.models.target import Target
from jspec.storage.identity import algorithms

TokenIds = Sequence[int] | np.ndarray  # A sample's prompt and reply.


class Source(Protocol):
    @property
    def target(self) -> Target:
        """The model whose states they are."""

    def read(self, samples: Sequence[TokenIds], taps: Taps) -> Iterator[np.ndarray]:
        """For each sample in turn, its taps side by side, [T - 1, F]. Nothing follows a last token, so it has none."""

    def identity(self) -> dict[str, Any]:
        """All that the states depend on. It holds no path or address."""


def states_identity(target: Target) -> dict[str, Any]:
    """What the states depend on, whichever source gives them."""
    facts = {"weights": target.weights_digest(), "config": target.architecture(), "dtype": target.dtype.name}
    return algorithms("features") | facts
