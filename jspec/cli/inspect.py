from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.data.corpus import Corpus
from jspec.evaluation.tables import Cell, Table
from jspec.training.inspection import marked_sample, vocabulary_coverage


@dataclass(frozen=True)
class Inspect:
    """Show a corpus sample with its supervised spans, and what a draft vocabulary would cover."""

    corpus: tyro.conf.Positional[Path]
    sample: int = 0
    """Which sample to show."""
    target: str | None = None
    """Where the tokenizer is. The default is the target that wrote the corpus."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Inspect, "inspect", arguments)
    corpus = Corpus.load(options.corpus)
    print(printable(marked_sample(corpus, options.sample, options.target)), end="\n\n")
    print(f"{corpus.tokens} supervised tokens in {len(corpus.samples)} samples. Supervised spans are in ⟦ ⟧.")
    rows: list[list[Cell]] = [[size, f"{share:.1%}"] for size, share in vocabulary_coverage(corpus).items()]
    Table("", ["draft vocabulary", "held-out tokens covered"], rows).print()
