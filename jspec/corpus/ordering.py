"""The order of a corpus's prompts, which stays the same however many replies are written at once."""

import itertools
import math
from collections import deque
from collections.abc import Container, Iterator
from typing import Protocol

import numpy as np

from jspec.common.errors import JspecError
from jspec.corpus.config import CorpusConfig
from jspec.corpus.conversation import Source, Writer, Written
from jspec.data.prompt import sample_count
from jspec.data.prompt_store import PromptStore
from jspec.data.turn import Reply, Turn

_MOST_HELD = 4096  # Finished rows that may wait behind a slow one.


class Replier(Protocol):
    capacity: int  # Turns that it works on at once.

    def submit(self, turn: Turn) -> None: ...

    def finished(self) -> list[tuple[Turn, Reply]]:
        """Work for a while, and return the turns that are done."""


def sources(
    store: PromptStore, config: CorpusConfig, endless: bool, new: range, first: int, failed: Container[int]
) -> Iterator[Source]:
    """A source for each sample of the prompts that are `new`, from the index `first` on, and those that `failed`."""
    count = sample_count(config.samples)
    for number, row in enumerate(_shuffled_rows(len(store) or None, config, endless)):
        for index in range(number * count, (number + 1) * count):
            if (number in new and index >= first) or index in failed:
                place, prompt = (f"its own prompt {number}", None) if row is None else store[row]
                if index == number * count or prompt is None or store.needs_a_reply(prompt):
                    yield index, place, prompt


def _shuffled_rows(count: int | None, config: CorpusConfig, endless: bool) -> Iterator[int | None]:
    """Each source's row, shuffled so that any start of a corpus is a fair mix. None is a prompt of the target's own."""
    if count is not None:
        rng = np.random.default_rng(config.seed)
        for row in rng.permutation(count):
            while rng.random() < config.own_prompts:
                yield None
            yield int(row)
    if endless and (count is None or config.own_prompts):
        yield from itertools.repeat(None)


def in_order(
    replier: Replier, writers: Iterator[tuple[int, Writer]], wanted: float = math.inf, longest: int = 2
) -> Iterator[tuple[int, Written]]:
    """Run writers side by side, and yield what they wrote by index. `wanted` is how many tokens will be taken."""
    running: dict[Turn, tuple[int, Writer]] = {}
    started: deque[int] = deque()
    finished: dict[int, Written] = {}
    rows, tokens = 1, longest // 2  # A first guess at the tokens per row.

    def advance(index: int, writer: Writer, reply: Reply | None) -> None:
        nonlocal rows, tokens, wanted
        try:
            turn = writer.send(reply)  # type: ignore[arg-type]
        except StopIteration as stop:
            finished[index] = stop.value
            size = sum(sample.tokens for sample in stop.value.samples)
            rows, tokens, wanted = rows + 1, tokens + size, wanted - size
        else:
            replier.submit(turn)
            running[turn] = index, writer

    def has_room() -> bool:
        """Start no more than seem needed: what is still running at the end is thrown away."""
        return len(running) < replier.capacity and len(started) < _MOST_HELD and len(running) * tokens / rows < wanted

    while True:
        while has_room() and (following := next(writers, None)):
            started.append(following[0])
            advance(*following, None)
            if not running:
                break
        if not started:
            return
        try:
            replies = replier.finished() if running else []
        except JspecError:  # Finished rows may wait behind unfinished ones, which a later run can write.
            for index, writer in running.values():
                advance(index, writer, Reply.failed("the run stopped"))
            last = max((index for index in started if finished[index].samples), default=-1)
            yield from ((index, finished[index]) for index in started if index <= last)
            raise
        for turn, reply in replies:
            advance(*running.pop(turn), reply)
        while started and started[0] in finished:
            yield started[0], finished.pop(started.popleft())
