from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tyro

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.common.errors import require
from jspec.corpus.config import CorpusConfig
from jspec.corpus.inspection import marked_sample, preview, vocabulary_coverage
from jspec.data.corpus import Corpus
from jspec.data.corpus_folder import HEADER_FILE, read_tally
from jspec.data.sample_table import SampleTable
from jspec.evaluation.tables import Cell, Table
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.loading import open_checkpoint

_SHOWN = 3


@dataclass(frozen=True)
class Inspect:
    """Show a corpus, or what `jspec corpus` would make of some data: rows, lengths and supervised tokens."""

    corpus: tyro.conf.Positional[str]
    """A corpus, or anything that --prompts takes."""
    sample: int = 0
    """Which sample to show. For data, the first of three."""
    target: str | None = None
    """Where the tokenizer is. The default is the target that wrote the corpus, or for data the default target."""
    rows: int = 10_000
    """For data: look at this many rows. 0 is all of them."""
    column: str | None = None
    """For data, as in `jspec corpus`."""
    keep_replies: bool = True
    """For data: show the rows' own replies, as `jspec corpus --keep-replies` takes them."""
    max_length: int | None = None
    """For data, as in `jspec corpus`."""
    system: str | None = None
    """For data, as in `jspec corpus`."""
    chat_template: str | None = None
    """For data, as in `jspec corpus`."""
    thinking: bool | None = None
    """For data, as in `jspec corpus`."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Inspect, "inspect", arguments)
    _show_corpus(options) if Path(options.corpus, HEADER_FILE).exists() else _show_data(options)


def _show_corpus(options: Inspect) -> None:
    require(
        replace(options, sample=0, target=None) == Inspect(options.corpus),
        f"{options.corpus} is a corpus already, so it takes only --sample and --target.",
    )
    corpus = Corpus.load(options.corpus)
    table = SampleTable.of(corpus.samples)
    print(printable(marked_sample(corpus, options.sample, options.target)), end="\n\n")
    print(f"{corpus.tokens} supervised tokens in {len(corpus)} samples. Supervised spans are in ⟦ ⟧.")
    for line in read_tally(table.shards).lines():
        print(printable(line))
    _print_lengths(table.lengths, table.supervised_between())
    rows: list[list[Cell]] = [[size, f"{share:.1%}"] for size, share in vocabulary_coverage(corpus).items()]
    Table("", ["draft vocabulary", "held-out tokens covered"], rows).print()


def _show_data(options: Inspect) -> None:
    require(min(options.rows, options.sample) >= 0, "rows and sample must be 0 or more.")
    chat = {"system": options.system, "chat_template": options.chat_template, "thinking": options.thinking}
    target = open_checkpoint(options.target or DEFAULT_TARGET, **chat)  # type: ignore[arg-type]
    config = CorpusConfig(max_length=options.max_length, keep_replies=options.keep_replies)
    show = range(options.sample, options.sample + _SHOWN)
    found = preview(target, options.corpus, config, options.column, options.rows or None, show)
    require(options.sample == 0 or found.shown, f"sample must be below {len(found.lengths)}, not {options.sample}.")
    for place, text in found.shown:
        print(printable(f"{place}:\n{text}"), end="\n\n")
    print(f"Rows: {found.kept_rows:,} kept, {found.skipped_rows:,} skipped. Supervised spans are in ⟦ ⟧.")
    if options.rows:
        print(f"At most the first {options.rows:,} rows are read. For all, use --rows 0.")
    for line in found.tally.lines():
        print(printable(line))
    if found.needing_reply:
        print(f"{found.needing_reply:,} rows need a reply from the target, which their lengths here leave out.")
    if found.lengths:
        _print_lengths(found.lengths, found.supervised)
    needs = ["--keep-replies"] * (options.keep_replies and any(found.supervised))
    if needs := needs + ["--bad-rows skip"] * bool(found.skipped_rows):
        print(f"To get this from `jspec corpus`, give it {' and '.join(needs)}.")


def _print_lengths(lengths: Sequence[int] | np.ndarray, supervised: Sequence[int] | np.ndarray) -> None:
    rows: list[list[Cell]] = [
        [name, *(int(value) for value in np.percentile(values, [0, 50, 90, 99, 100])), int(np.sum(values))]
        for name, values in (("all", lengths), ("supervised", supervised))
    ]
    Table("", ["tokens per sample", "least", "median", "90%", "99%", "most", "total"], rows).print()
