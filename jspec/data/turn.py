"""What is asked of whoever writes a reply, be it the engine or a server, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.core.settings import Settings
from jspec.models.tokenizer import Message, Variables, assistant


@dataclass(frozen=True, eq=False)
class Turn:
    id: int | str  # Of its prompt. With the seed and `number`, it fixes the random numbers.
    number: int
    ids: list[int]
    settings: Settings
    messages: Sequence[Message] | None = None  # The chat that `ids` stand for, for a server that takes no ids.
    variables: Variables = None


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # With the end token, or the one that completes a stop string.
    message: Message
    was_cut: bool = False  # By a limit on length.
    failure: str | None = None  # Why there is no reply.
    text: str | None = None
    responses: Sequence[dict[str, Any]] = ()  # A server's own. There are several if it stopped where jspec would not.
    features: np.ndarray | None = None  # The target's, if they were kept. They cover the context too.

    @classmethod
    def failed(cls, cause: str) -> "Reply":
        return cls([], assistant(""), failure=cause)
