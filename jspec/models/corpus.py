"""A corpus: token sequences with the spans that the assistant wrote, and its files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jspec.errors import require
from jspec.files import PathLike, locked, read_json, read_lines, write_lines
from jspec.identity import claim, digest

FORMAT_VERSION = 1
HEADER_FILE, SAMPLES_FILE = "corpus.json", "samples.jsonl"


@dataclass(frozen=True, eq=False)
class CorpusSample:
    token_ids: np.ndarray
    spans: tuple[tuple[int, int], ...]  # The supervised tokens, each span from its start up to its end.
    prompt: str  # A hash of the first user message, to notice evaluation prompts.

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "CorpusSample":
        return cls(np.array(row["token_ids"], np.int32), tuple((a, b) for a, b in row["spans"]), row["prompt"])

    def to_json(self) -> dict[str, Any]:
        return {"token_ids": self.token_ids.tolist(), "spans": self.spans, "prompt": self.prompt}

    @property
    def supervised(self) -> np.ndarray:
        mask = np.zeros(len(self.token_ids), bool)
        for start, end in self.spans:
            mask[start:end] = True
        return mask


@dataclass(frozen=True, eq=False)
class Corpus:
    samples: list[CorpusSample]
    target: dict[str, Any] | None = None  # The identity of the model that it was made with.

    @classmethod
    def of(cls, rollouts: Iterable[Any]) -> "Corpus":
        """From an engine's finished samples, with their new tokens supervised."""
        samples = []
        for rollout in rollouts:
            if rollout.ok:
                ids, start = np.array(rollout.prompt_ids + rollout.token_ids, np.int32), len(rollout.prompt_ids)
                samples.append(CorpusSample(ids, ((start, len(ids)),), prompt_digest(rollout.prompt_ids)))
        return cls(samples)

    @classmethod
    def load(cls, folder: PathLike) -> "Corpus":
        folder = Path(folder)
        require((folder / HEADER_FILE).exists(), f"{folder} is not a corpus. Make one with `jspec corpus`.")
        header = read_json(folder / HEADER_FILE, FORMAT_VERSION)
        samples = [CorpusSample.from_json(row) for row in read_lines(folder / SAMPLES_FILE)]
        require(samples, f"The corpus {folder} is empty. Run `jspec corpus` again to fill it.")
        return cls(samples, header["target"])

    def save(self, folder: PathLike) -> None:
        with locked(Path(folder)):
            claim(Path(folder) / HEADER_FILE, FORMAT_VERSION, {"samples": self.digest()}, target=self.target)
            write_lines(Path(folder) / SAMPLES_FILE, (sample.to_json() for sample in self.samples))

    @property
    def tokens(self) -> int:
        """The number of supervised tokens."""
        return sum(end - start for sample in self.samples for start, end in sample.spans)

    def first(self, tokens: int) -> "Corpus":
        """The fewest first samples that hold this many supervised tokens, or all of them."""
        totals = np.cumsum([sample.supervised.sum() for sample in self.samples])
        return Corpus(self.samples[: np.searchsorted(totals, tokens) + 1], self.target)

    def digest(self) -> str:
        return digest([digest([sample.token_ids.tolist(), sample.spans]) for sample in self.samples])

    def prompt_digests(self) -> set[str]:
        """A hash of each prompt's text and one of its ids, so that it is noticed in either form."""
        of_ids = {prompt_digest(sample.token_ids[: sample.spans[0][0]]) for sample in self.samples if sample.spans}
        return {sample.prompt for sample in self.samples} | of_ids

    def token_counts(self, vocab_size: int) -> np.ndarray:
        supervised = [sample.token_ids[sample.supervised] for sample in self.samples]
        return np.bincount(np.concatenate(supervised), minlength=vocab_size)

    def draft_vocabulary(self, size: int, vocab_size: int) -> np.ndarray | None:
        """The most frequent supervised tokens, sorted by id. None if that would be every token."""
        # Among unseen tokens the lower ids win, which tokenizers give to the commoner ones.
        return None if size >= vocab_size else np.sort(np.argsort(-self.token_counts(vocab_size), kind="stable")[:size])


def prompt_digest(prompt: str | Iterable[int]) -> str:
    """A short hash of a user message, blind to case and spacing, or of prompt ids."""
    return digest(" ".join(prompt.casefold().split()) if isinstance(prompt, str) else list(map(int, prompt)))[:10]
