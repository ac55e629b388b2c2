"""What a conversation asks of whoever writes the replies, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from jspec.core.settings import Settings
from jspec.models.tokenizer import Message, Variables


@dataclass(frozen=True, eq=False)
class Turn:
    index: int  # Of its row. With the seed and `number`, it fixes the random numbers.
    number: int
    ids: list[int]
    settings: Settings
    messages: Sequence[Message] | None = None  # The chat that `ids` stand for, if they stand for one.
    variables: Variables = None


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    message: Message
    was_cut: bool = False  # By a limit on length.
    failure: str | None = None


class Replier(Protocol):
    capacity: int  # Turns that it works on at once.

    def submit(self, turn: Turn) -> None: ...

    def finished(self) -> list[tuple[Turn, Reply]]:
        """Work for a while, and return the turns that are done."""
