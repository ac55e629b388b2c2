"""A corpus: token sequences with the spans that the assistant wrote."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from jspec.common.errors import require
from jspec.data.corpus_folder import HEADER_FILE, part_name, read_samples, require_own, shard_writer
from jspec.data.sample import CorpusSample, prompt_digest
from jspec.data.sample_table import SampleTable
from jspec.storage.files import PathLike, locked, read_json
from jspec.storage.identity import claim
from jspec.storage.migrations.corpora import FORMAT

_MOST_MIXED = 100_000_000  # Samples, with their repeats.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Text to train a head on: `samples` for a `target`. It has a length, can be indexed and sliced, and two can be
    joined with `+`.
    """

    samples: SampleTable
    """Its samples, as a list that cannot be changed. Those of a stored corpus are read from the disk when asked for."""
    target: dict[str, Any] | None = None
    """The identity of the model that it was made with, if that is known."""

    def __init__(self, samples: Iterable[CorpusSample], target: dict[str, Any] | None = None):
        object.__setattr__(self, "samples", SampleTable.of(samples))
        object.__setattr__(self, "target", target)

    def __repr__(self) -> str:
        made_with = f", for {self.target['name']}" if self.target else ""
        return f"Corpus({len(self):,} samples, {self.tokens:,} supervised tokens{made_with})"

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[CorpusSample]:
        return iter(self.samples)

    def __getitem__(self, index: int | slice) -> Any:
        return Corpus(self.samples.take(index), self.target) if isinstance(index, slice) else self.samples[index]

    def __add__(self, other: "Corpus") -> "Corpus":
        if not isinstance(other, Corpus):
            return NotImplemented
        return Corpus(SampleTable.joined([self.samples, other.samples]), _shared_target([self.target, other.target]))

    @classmethod
    def of(cls, rollouts: Iterable[Any]) -> "Corpus":
        """A corpus from `rollouts`, an engine's finished samples, with their new tokens supervised."""
        samples, openings = [], {}
        for rollout in rollouts:
            # Later turns differ from sample to sample, so the first says which prompt they belong to.
            if not rollout.turn or rollout.id not in openings:
                openings[rollout.id] = prompt_digest(rollout.prompt_ids)
            if rollout.ok:
                ids, start = np.array(rollout.prompt_ids + rollout.token_ids, np.int32), len(rollout.prompt_ids)
                samples.append(CorpusSample(ids, ((start, len(ids)),), openings[rollout.id]))
        return cls(samples)

    @classmethod
    def mix(cls, corpora: Sequence["Corpus"], weights: Sequence[float] | None = None) -> "Corpus":
        """Interleave corpora. Nothing is copied, and nothing is left out.

        Args:
            corpora: With one tokenizer.
            weights: Each one's share of the supervised tokens. A corpus that is too small for its share is repeated.
                The default takes every sample once.

        Returns:
            The mix.
        """
        require(corpora and all(corpus.tokens for corpus in corpora), "Mixing needs corpora that are not empty.")
        sizes = np.array([corpus.tokens for corpus in corpora], float)
        shares = sizes if weights is None else np.array(weights, float)
        require(len(shares) == len(sizes), f"There are {len(sizes)} corpora but {len(shares)} weights.")
        require(all(0 < share < math.inf for share in shares), f"Weights must be above 0, not {weights}.")
        repeats = shares / sizes / (shares / sizes).min()
        counts = np.rint(repeats * [len(corpus) for corpus in corpora])
        require(
            counts.sum() <= _MOST_MIXED, f"These weights repeat a corpus {repeats.max():,.0f} times. Even them out."
        )
        tables = [one.samples.take(np.arange(int(n)) % len(one)) for one, n in zip(corpora, counts, strict=True)]
        progress = np.concatenate([(np.arange(len(table)) + 0.5) / len(table) for table in tables])
        mixed = SampleTable.joined(tables).take(np.argsort(progress, kind="stable"))
        return cls(mixed, _shared_target([corpus.target for corpus in corpora]))

    @classmethod
    def load(cls, folder: PathLike) -> "Corpus":
        """The corpus in `folder`."""
        folder = Path(folder)
        require((folder / HEADER_FILE).exists(), f"{folder} is not a corpus. Make one with `jspec corpus`.")
        header, samples = read_json(folder / HEADER_FILE, FORMAT), read_samples(folder)
        require(samples, f"The corpus {folder} is empty. Run `jspec corpus` again to fill it.")
        return cls(samples, header["target"])

    def save(self, folder: PathLike, append: bool = False) -> None:
        """Write it into `folder`, which must be new or empty.

        With `append`, the folder may hold a corpus already, and other processes may append to it at the same time.
        """
        folder, name = Path(folder), part_name(0, 1)
        header: Any = None if append else {"settings": {"samples": self.digest()}, "target": self.target}
        if append:
            require_own(folder)
            with locked(folder, wait=True, quiet=True):
                if not (folder / HEADER_FILE).exists():
                    claim(folder / HEADER_FILE, FORMAT, {"samples": "appended"}, target=self.target)
            _shared_target([read_json(folder / HEADER_FILE, FORMAT)["target"], self.target])
            name = f"added-{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        with shard_writer(folder, name, header) as writer:
            for index in range(writer.next, len(self)):
                writer.add(index, [self.samples[index]])

    @property
    def tokens(self) -> int:
        """The number of supervised tokens."""
        return int(self.samples.supervised_between().sum())

    def first(self, tokens: int) -> "Corpus":
        """The fewest first samples that hold `tokens` supervised tokens, or all of them."""
        return self[: np.searchsorted(np.cumsum(self.samples.supervised_between()), tokens) + 1]

    def digest(self) -> str:
        """A hash of its tokens and spans."""
        return self.samples.digest()

    def prompt_digests(self) -> set[str]:
        """A hash of each prompt's text and one of its ids, so that it is noticed in either form."""
        both = pa.concat_arrays([self.samples.column("prompt"), self.samples.column("prompt_ids")])
        return set(pa.compute.unique(both).to_pylist()) - {""}

    def token_counts(self, vocab_size: int) -> np.ndarray:
        """[vocab_size], how often each id below `vocab_size` is supervised."""
        return self.samples.token_counts(vocab_size)

    def draft_vocabulary(self, size: int, vocab_size: int) -> np.ndarray | None:
        """The `size` most frequent supervised ids, in order. None if that would be all of `vocab_size`."""
        # Among unseen tokens the lower ids win, which tokenizers give to the commoner ones.
        return None if size >= vocab_size else np.sort(np.argsort(-self.token_counts(vocab_size), kind="stable")[:size])


def _shared_target(targets: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    known = [target for target in targets if target]
    for other in known[1:]:
        require(
            known[0]["tokenizer"] == other["tokenizer"],
            f"The corpora for {known[0]['name']} and {other['name']} have different tokenizers.",
        )
    return next(iter(known), None)
