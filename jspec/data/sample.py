"""One sequence of a corpus."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.storage.identity import digest


@dataclass(frozen=True, eq=False)
class CorpusSample:
    """One sequence to train on."""

    token_ids: np.ndarray
    """[T], the whole conversation, as a NumPy array."""
    spans: tuple[tuple[int, int], ...]
    """The supervised tokens, which a head learns to predict. Each span runs from its start up to its end."""
    prompt: str = ""
    """A hash of the first user message, to notice evaluation prompts."""

    def __repr__(self) -> str:
        return f"CorpusSample({len(self.token_ids)} tokens, supervised spans {list(self.spans)})"

    def __eq__(self, other: object) -> bool:
        """By value, since a stored corpus makes a new object at every read."""
        return isinstance(other, CorpusSample) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((len(self.token_ids), self.prompt))

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "CorpusSample":
        """The sample in a `row` of samples.jsonl."""
        return cls(np.array(row["token_ids"], np.int32), tuple((a, b) for a, b in row["spans"]), row["prompt"])

    def to_json(self) -> dict[str, Any]:
        """Its row of samples.jsonl."""
        return {"token_ids": self.token_ids.tolist(), "spans": self.spans, "prompt": self.prompt}

    @property
    def supervised(self) -> np.ndarray:
        """[T], true inside the spans."""
        mask = np.zeros(len(self.token_ids), bool)
        for start, end in self.spans:
            mask[start:end] = True
        return mask

    @property
    def tokens(self) -> int:
        """The number of supervised tokens."""
        return sum(end - start for start, end in self.spans)


def prompt_digest(prompt: str | Iterable[int]) -> str:
    """A short hash of a user message, blind to case and spacing, or of prompt ids."""
    return digest(" ".join(prompt.casefold().split()) if isinstance(prompt, str) else list(map(int, prompt)))[:10]
