"""What a conversation asks of whoever writes the replies, and what it gets back."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jspec.core.settings import Settings
from jspec.models.tokenizer import Message, Options


@dataclass(frozen=True, eq=False)
class Question:
    index: int  # With the seed and the turn, it fixes the random numbers.
    turn: int
    ids: list[int]
    settings: Settings
    messages: Sequence[Message] | None = None  # The chat that `ids` stand for, if they stand for one.
    options: Options = None


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    message: Message
    was_cut: bool = False  # By a limit on length.
    features: np.ndarray | None = None
    refusal: str | None = None


class Answerer(Protocol):
    capacity: int  # Questions that it works on at once.

    def submit(self, question: Question) -> Hashable:
        """Start on a question, and return a ticket for it."""

    def finished(self) -> list[tuple[Hashable, Answer]]:
        """Work for a while, and return the tickets that are done."""
