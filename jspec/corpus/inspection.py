"""Look inside a corpus, or at what a data file would become."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from jspec.common.errors import require
from jspec.corpus.config import CorpusConfig
from jspec.corpus.conversation import Conversations
from jspec.data.corpus import Corpus
from jspec.data.prompts import PromptSource, read_prompts
from jspec.data.sample import CorpusSample
from jspec.data.tally import Tally
from jspec.models import hub
from jspec.models.outline import Outline
from jspec.models.tokenizer import Tokenizer


def marked_sample(corpus: Corpus, index: int, target: str | None = None) -> str:
    """A sample's text, with each supervised span in double brackets."""
    require(0 <= index < len(corpus.samples), f"sample must be from 0 to {len(corpus.samples) - 1}, not {index}.")
    recorded, tokenizer = corpus.target or {}, None
    if recorded.get("tokenizer"):
        folder, _ = hub.fetch(target or recorded["name"], hub.SMALL_FILES, None if target else recorded["revision"])
        tokenizer = Tokenizer.load(folder, None, None, None)
        require(
            tokenizer and tokenizer.digest == recorded["tokenizer"], f"The corpus has another tokenizer than {folder}."
        )
    return marked(corpus.samples[index], tokenizer)


def marked(sample: CorpusSample, tokenizer: Tokenizer | None) -> str:
    ids, bounds = sample.token_ids.tolist(), [0, *np.ravel(sample.spans), len(sample.token_ids)]
    if tokenizer is None:
        texts = [" ".join(map(str, ids[start:end])) for start, end in itertools.pairwise(bounds)]
    else:  # Decoded alone, a part would lose its first space to SentencePiece.
        so_far = [tokenizer.decode(ids[:end], special=True) for end in bounds]
        texts = [so_far[-1][len(before) : len(after)] for before, after in itertools.pairwise(so_far)]
    return "".join(f"⟦{text}⟧" if place % 2 else text for place, text in enumerate(texts))


def vocabulary_coverage(corpus: Corpus, sizes: tuple[int, ...] = (2048, 4096, 8192, 16384, 32768)) -> dict[int, float]:
    """The share of some samples' tokens that a vocabulary built from the others holds."""
    if len(corpus) < 2:
        return {}
    counts = corpus.token_counts(max(sizes))
    held_out = corpus[:: max(10, len(corpus) // 5000)].token_counts(len(counts))
    by_frequency = held_out[np.argsort(held_out - counts, kind="stable")]
    return {size: by_frequency[:size].sum() / max(held_out.sum(), 1) for size in sizes}


@dataclass
class Preview:
    """What a corpus would make of a file's rows."""

    kept_rows: int = 0
    needing_reply: int = 0  # Rows for which the target would write one.
    tally: Tally = field(default_factory=Tally)
    lengths: list[int] = field(default_factory=list)
    supervised: list[int] = field(default_factory=list)
    shown: list[tuple[str, str]] = field(default_factory=list)  # A few samples: each one's place and marked text.

    @property
    def skipped_rows(self) -> int:
        return sum(count for cause, (count, _) in self.tally.counts.items() if cause.startswith("rows skipped"))


def preview(
    target: Outline, source: PromptSource, config: CorpusConfig, column: str | None, rows: int | None, show: range
) -> Preview:
    """Nothing is generated: a conversation is followed as far as its first turn that has no reply."""
    with read_prompts(source, column, "skip", rows=rows) as store:
        found, tokenizer = Preview(tally=store.skipped), target.origin.tokenizer
        sources = ((index, *store[index]) for index in range(len(store)))
        for index, writer in Conversations(target, config, "skip").writers(sources):
            try:
                turn = next(writer)
                samples, ending = [CorpusSample(np.array(turn.ids), ())], "⟦(the target's reply)⟧"
                found.needing_reply += 1
            except StopIteration as stop:
                samples, ending = stop.value.samples, ""
                found.tally.update(stop.value.tally)
            found.kept_rows += bool(samples)
            for sample in samples:
                if len(found.lengths) in show:
                    found.shown.append((store[index][0], marked(sample, tokenizer) + ending))
                found.lengths.append(len(sample.token_ids))
                found.supervised.append(sample.tokens)
    return found
