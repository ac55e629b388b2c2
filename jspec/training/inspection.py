"""Look inside a corpus."""

import numpy as np

from jspec.common.errors import require
from jspec.data.corpus import Corpus
from jspec.models import hub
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
    sample = corpus.samples[index]
    parts = np.split(sample.token_ids, np.ravel(sample.spans))
    texts = [tokenizer.decode(ids.tolist(), special=True) if tokenizer else " ".join(map(str, ids)) for ids in parts]
    return "".join(f"⟦{text}⟧" if place % 2 else text for place, text in enumerate(texts))


def vocabulary_coverage(corpus: Corpus, sizes: tuple[int, ...] = (2048, 4096, 8192, 16384, 32768)) -> dict[int, float]:
    """The share of every tenth sample's tokens that a vocabulary built from the others holds."""
    if len(corpus.samples) < 2:
        return {}
    ids = 1 + max(*sizes, *(int(sample.token_ids.max()) for sample in corpus.samples))
    held_out = Corpus(corpus.samples[::10]).token_counts(ids)
    rest = Corpus([sample for index, sample in enumerate(corpus.samples) if index % 10])
    return {size: held_out[rest.draft_vocabulary(size, ids)].sum() / held_out.sum() for size in sizes}
