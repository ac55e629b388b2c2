"""A corpus: token sequences with the spans that the assistant wrote, and its files."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jspec.common.errors import require
from jspec.storage.files import PathLike, locked, read_json, read_lines, write_lines
from jspec.storage.identity import claim, digest

FORMAT_VERSION = 1
HEADER_FILE, SAMPLES_FILE = "corpus.json", "samples.jsonl"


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


@dataclass(frozen=True, eq=False)
class Corpus:
    """Text to train a head on. It has a length, can be indexed and sliced, and two can be joined with `+`."""

    samples: list[CorpusSample]
    """Its sequences."""
    target: dict[str, Any] | None = None
    """The identity of the model that it was made with, if that is known."""

    def __repr__(self) -> str:
        made_with = f", for {self.target['name']}" if self.target else ""
        return f"Corpus({len(self):,} samples, {self.tokens:,} supervised tokens{made_with})"

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[CorpusSample]:
        return iter(self.samples)

    def __getitem__(self, index: int | slice) -> Any:
        return Corpus(self.samples[index], self.target) if isinstance(index, slice) else self.samples[index]

    def __add__(self, other: "Corpus") -> "Corpus":
        if not isinstance(other, Corpus):
            return NotImplemented
        if self.target and other.target:
            require(
                self.target["tokenizer"] == other.target["tokenizer"],
                f"The corpora for {self.target['name']} and {other.target['name']} have different tokenizers.",
            )
        return Corpus([*self.samples, *other.samples], self.target or other.target)

    @classmethod
    def of(cls, rollouts: Iterable[Any]) -> "Corpus":
        """A corpus from `rollouts`, an engine's finished samples, with their new tokens supervised."""
        samples = []
        for rollout in rollouts:
            if rollout.ok:
                ids, start = np.array(rollout.prompt_ids + rollout.token_ids, np.int32), len(rollout.prompt_ids)
                samples.append(CorpusSample(ids, ((start, len(ids)),), prompt_digest(rollout.prompt_ids)))
        return cls(samples)

    @classmethod
    def load(cls, folder: PathLike) -> "Corpus":
        """The corpus in `folder`."""
        folder = Path(folder)
        require((folder / HEADER_FILE).exists(), f"{folder} is not a corpus. Make one with `jspec corpus`.")
        header = read_json(folder / HEADER_FILE, FORMAT_VERSION)
        samples = [CorpusSample.from_json(row) for row in read_lines(folder / SAMPLES_FILE)]
        require(samples, f"The corpus {folder} is empty. Run `jspec corpus` again to fill it.")
        return cls(samples, header["target"])

    def save(self, folder: PathLike) -> None:
        """Write it into `folder`, which must be new or empty."""
        with locked(Path(folder)):
            claim(Path(folder) / HEADER_FILE, FORMAT_VERSION, {"samples": self.digest()}, target=self.target)
            write_lines(Path(folder) / SAMPLES_FILE, (sample.to_json() for sample in self.samples))

    @property
    def tokens(self) -> int:
        """The number of supervised tokens."""
        return sum(end - start for sample in self.samples for start, end in sample.spans)

    def first(self, tokens: int) -> "Corpus":
        """The fewest first samples that hold `tokens` supervised tokens, or all of them."""
        totals = np.cumsum([sample.supervised.sum() for sample in self.samples])
        return self[: np.searchsorted(totals, tokens) + 1]

    def digest(self) -> str:
        """A hash of its tokens and spans."""
        return digest([digest([sample.token_ids.tolist(), sample.spans]) for sample in self.samples])

    def prompt_digests(self) -> set[str]:
        """A hash of each prompt's text and one of its ids, so that it is noticed in either form."""
        of_ids = {prompt_digest(sample.token_ids[: sample.spans[0][0]]) for sample in self.samples if sample.spans}
        return {sample.prompt for sample in self.samples if sample.prompt} | of_ids

    def token_counts(self, vocab_size: int) -> np.ndarray:
        """[vocab_size], how often each id below `vocab_size` is supervised."""
        supervised = [sample.token_ids[sample.supervised] for sample in self.samples]
        return np.bincount(np.concatenate(supervised), minlength=vocab_size)

    def draft_vocabulary(self, size: int, vocab_size: int) -> np.ndarray | None:
        """The `size` most frequent supervised ids, in order. None if that would be all of `vocab_size`."""
        # Among unseen tokens the lower ids win, which tokenizers give to the commoner ones.
        return None if size >= vocab_size else np.sort(np.argsort(-self.token_counts(vocab_size), kind="stable")[:size])


def prompt_digest(prompt: str | Iterable[int]) -> str:
    """A short hash of a user message, blind to case and spacing, or of prompt ids."""
    return digest(" ".join(prompt.casefold().split()) if isinstance(prompt, str) else list(map(int, prompt)))[:10]
