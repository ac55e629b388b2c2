"""Which tree to use for the next rounds."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from jspec.tree import PLAIN, TreeShape

FIRST_ROUNDS = 16  # Summed over rows. Fewer say too little about the acceptance of a tree.


@dataclass(frozen=True)
class Call:
    """One run of rounds on the device, as the engine logs it."""

    at: float  # Seconds since the engine was made.
    running: int
    shape: TreeShape
    rounds: int
    row_rounds: int  # Rounds summed over the rows that took part.
    tokens: int
    seconds: float


class Policy(Protocol):
    shapes: tuple[TreeShape, ...]  # Everything `choose` may return, so that it can be compiled ahead.

    def choose(self, running: int) -> TreeShape: ...

    def record(self, call: Call) -> None: ...


class Fixed:
    """One tree, or plain decoding while more than `up_to` requests run."""

    def __init__(self, shape: TreeShape, up_to: int | None = None):
        self.shapes: tuple[TreeShape, ...] = (shape,) if up_to is None else (shape, PLAIN)
        self.up_to = up_to

    def choose(self, running: int) -> TreeShape:
        return self.shapes[0] if self.up_to is None or running <= self.up_to else PLAIN

    def record(self, call: Call) -> None:
        pass


class Bandit:
    """The tree with the best measured tokens per second at this load, with a little exploration.

    A round's time depends on the load but its acceptance does not, so the two are averaged apart
    and every load shares what is known about acceptance. A tree's first call at a load is not timed,
    since it also pays for compiling and for resizing the batch.
    """

    def __init__(self, shapes: tuple[TreeShape, ...], exploration: float = 0.01):
        """`shapes` go from small to large. `exploration` is the share of time that may be lost to slower ones."""
        self.shapes, self.exploration = shapes, exploration
        self._seconds: dict[tuple[int, TreeShape], deque[float]] = {}  # Per round, in the latest calls.
        self._tokens: dict[TreeShape, _Mean] = defaultdict(lambda: _Mean(memory=400))
        self._tries: dict[int, Counter[TreeShape]] = defaultdict(Counter)  # Per load, the latest choice last.
        self._allowance = 0.0  # Seconds that exploring may still lose.

    @classmethod
    def below(cls, largest: TreeShape) -> "Bandit":
        """Plain decoding, `largest`, and trees with each power of two of nodes from four up to it."""
        smaller = [
            TreeShape(min(largest.depth, nodes - 1), min(largest.width, nodes // 2), nodes)
            for nodes in (4, 8, 16, 32, 64)
            if nodes < largest.nodes
        ]
        return cls((PLAIN, *smaller, largest))

    def _rates(self, load: int) -> dict[TreeShape, float]:
        """Tokens per second and row, for the trees that have been timed at this load."""
        return {
            shape: self._tokens[shape].value / statistics.median_low(seconds)  # Noise only ever adds time.
            for shape in self.shapes
            if (seconds := self._seconds.get((load, shape)))
        }

    def _contenders(self, rates: dict[TreeShape, float]) -> Iterator[TreeShape]:
        """Trees grow dearer in order, so one that loses to a smaller one rules out the larger ones."""
        best = 0.0
        for shape in self.shapes:
            yield shape
            if shape in rates and rates[shape] < 0.9 * (best := max(best, rates[shape])):
                return

    def choose(self, running: int) -> TreeShape:
        rates, tries = self._rates(_load(running)), self._tries[_load(running)]
        contenders = list(self._contenders(rates))
        unknown = [shape for shape in contenders if tries[shape] < 2 or self._tokens[shape].weight < FIRST_ROUNDS]
        if unknown:
            choice = unknown[0]
        elif self._allowance > 0 or not rates:
            choice = next(shape for shape in tries if shape in contenders)
        else:
            choice = max(rates, key=rates.__getitem__)
        tries[choice] = tries.pop(choice, 0) + 1
        return choice

    def record(self, call: Call) -> None:
        load = _load(call.running)
        self._tokens[call.shape].add(call.tokens, call.row_rounds)
        if (load, call.shape) not in self._seconds:
            self._seconds[load, call.shape] = deque(maxlen=7)
            return
        self._seconds[load, call.shape].append(call.seconds / call.rounds)
        rates = self._rates(load)
        lost = 1 - rates[call.shape] / max(rates.values())
        self._allowance += call.seconds * (self.exploration - lost)


def _load(running: int) -> int:
    return (running - 1).bit_length()


class _Mean:
    """A weighted mean that forgets all but about the last `memory` of weight."""

    def __init__(self, memory: float):
        self.memory, self.weight, self.value = memory, 0.0, 0.0

    def add(self, total: float, weight: float) -> None:
        kept = min(self.weight, self.memory)
        self.value, self.weight = (self.value * kept + total) / (kept + weight), kept + weight
