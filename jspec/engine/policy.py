"""Which tree to use for the next rounds."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from jspec.core.tree import PLAIN, TreeShape
from jspec.engine.speeds import Speeds

REST = 3  # Calls of the best tree between trials. A trial means something only beside a fresh measurement of that.


@dataclass(frozen=True)
class Call:
    """One run of a few rounds on the device, as the engine reports it to a `Policy`."""

    at: float
    """Seconds since the engine was made."""
    running: int
    """Requests in the batch."""
    shape: TreeShape
    """The tree that was used."""
    rounds: int
    """Rounds that were run."""
    row_rounds: int
    """Rounds summed over the rows that took part."""
    tokens: int
    """Tokens that were emitted."""
    seconds: float
    """The time that it took."""


class Policy(Protocol):
    """Chooses the tree for an engine's next rounds."""

    shapes: tuple[TreeShape, ...]
    """Everything that `choose` may return, so that it can be compiled ahead."""

    def choose(self, running: int) -> TreeShape:
        """The tree to use while `running` requests are in the batch."""

    def record(self, call: Call) -> None:
        """Learn from a `call` that has finished."""


class Fixed:
    """One tree, or plain decoding while more than `up_to` requests run."""

    def __init__(self, shape: TreeShape, up_to: int | None = None):
        self.shapes: tuple[TreeShape, ...] = (shape,) if up_to is None else (shape, PLAIN)
        self.up_to = up_to

    def choose(self, running: int) -> TreeShape:
        return self.shapes[0] if self.up_to is None or running <= self.up_to else PLAIN

    def record(self, call: Call) -> None:
        pass


class Bandit(Policy):
    """The policy of `adaptive`: the tree with the most tokens per second at this load, with short trials of others.

    Args:
        shapes: The trees to choose from, from small to large.
        exploration: The share of time that may be lost to slower ones.
    """

    def __init__(self, shapes: tuple[TreeShape, ...], exploration: float = 0.01):
        self.shapes, self.exploration = shapes, exploration
        self._speeds = Speeds([shape.nodes for shape in shapes])
        self._since_trial, self._checks = 0, itertools.count()
        self._allowance = 0.0  # Seconds that exploring may still lose.

    @classmethod
    def below(cls, largest: TreeShape) -> "Bandit":
        """A bandit over plain decoding, `largest`, and trees with each power of two of nodes from four up to it."""
        smaller = [
            replace(
                largest,
                depth=min(largest.depth, nodes - 1),
                width=min(largest.width, nodes // 2),
                nodes=nodes,
                frontier=largest.frontier and min(largest.frontier, nodes - 2),
            )
            for nodes in (4, 8, 16, 32, 64, 128, 256)
            if nodes < largest.nodes
        ]
        return cls((PLAIN, *smaller, largest))

    def choose(self, running: int) -> TreeShape:
        behind, doubt = self._speeds.standings(running)
        choice = best = int(np.argmin(behind))
        if self._since_trial >= REST:
            choice = int(np.argmax(doubt - behind))  # A tree is tried while its gap to the best is within the doubt.
            # An estimate can be both sure and wrong, so the best tree's neighbours are checked now and then.
            neighbours = [index for index in (best + 1, best - 1) if 0 <= index < len(self.shapes)]
            if choice == best and neighbours and self._allowance > 0:
                choice = neighbours[next(self._checks) % len(neighbours)]
        self._since_trial = self._since_trial + 1 if choice == best else 0
        return self.shapes[choice]

    def record(self, call: Call) -> None:
        tree = self.shapes.index(call.shape)
        self._speeds.add_acceptance(tree, call.tokens, call.row_rounds)
        if self._speeds.add_timing(tree, call.running, call.seconds / call.rounds):
            behind, _ = self._speeds.standings(call.running)
            self._allowance += call.seconds * (self.exploration - (1 - math.exp(-behind[tree])))
