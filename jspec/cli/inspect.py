from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.common.errors import require
from jspec.common.options import changed, group
from jspec.corpus.config import CorpusConfig
from jspec.corpus.inspection import Preview, marked_sample, preview, vocabulary_coverage
from jspec.data.corpus import Corpus
from jspec.data.corpus_folder import HEADER_FILE, read_tally
from jspec.evaluation.tables import Cell, Table
from jspec.models.loading import load_target
from jspec.workflows.options import PromptFile, TargetOptions

_SHOWN = 3


@dataclass(frozen=True)
class Inspect:
    """Show a corpus, or what `jspec corpus` would make of some data: rows, lengths and supervised tokens."""

    corpus: tyro.conf.Positional[str]
    """A corpus, or anything that --prompts takes."""
    sample: int = 0
    """Which sample to show. For data, the first of three."""
    rows: int = 10_000
    """For data: look at this many rows. 0 is all of them."""
    model: TargetOptions = group(TargetOptions, "target", "system", "chat_template", "thinking")
    file: PromptFile = group(PromptFile, "column")
    config: CorpusConfig = group(CorpusConfig, "keep_replies", "max_length", keep_replies=True)


def main(arguments: Sequence[str]) -> None:
    command = parse(Inspect, "inspect", arguments)
    model, source = command.model, command.corpus
    if Path(source, HEADER_FILE).exists():
        only_these = changed(command, sample=0, target=None) == Inspect(source)
        require(only_these, f"{source} is a corpus already, so it takes only --sample and --target.")
        _show_corpus(Corpus.load(source), command.sample, model.target)
        return
    require(min(command.rows, command.sample) >= 0, "rows and sample must be 0 or more.")
    target = load_target(
        model.name, system=model.system, chat_template=model.chat_template, thinking=model.thinking, layers=False
    )
    show = range(command.sample, command.sample + _SHOWN)
    found = preview(target, source, command.config, command.file.column, command.rows or None, show)
    require(command.sample == 0 or found.shown, f"sample must be below {len(found.lengths)}, not {command.sample}.")
    _show_data(found, command.rows, command.config.keep_replies)


def _show_corpus(corpus: Corpus, sample: int, target: str | None) -> None:
    print(printable(marked_sample(corpus, sample, target)), end="\n\n")
    print(f"{corpus.tokens} supervised tokens in {len(corpus)} samples. Supervised spans are in ⟦ ⟧.")
    for line in read_tally(corpus.samples.shards).lines():
        print(printable(line))
    _print_lengths(corpus.samples.lengths, corpus.samples.supervised_between())
    rows: list[list[Cell]] = [[size, f"{share:.1%}"] for size, share in vocabulary_coverage(corpus).items()]
    Table("", ["draft vocabulary", "held-out tokens covered"], rows).print()


def _show_data(found: Preview, rows: int, keep_replies: bool) -> None:
    for place, text in found.shown:
        print(printable(f"{place}:\n{text}"), end="\n\n")
    print(f"Rows: {found.kept_rows:,} kept, {found.skipped_rows:,} skipped. Supervised spans are in ⟦ ⟧.")
    if rows:
        print(f"At most the first {rows:,} rows are read. For all, use --rows 0.")
    for line in found.tally.lines():
        print(printable(line))
    if found.needing_reply:
        print(f"{found.needing_reply:,} rows need a reply from the target, which their lengths here leave out.")
    if found.lengths:
        _print_lengths(found.lengths, found.supervised)
    needs = ["--keep-replies"] * (keep_replies and any(found.supervised))
    if needs := needs + ["--bad-rows skip"] * bool(found.skipped_rows):
        print(f"To get this from `jspec corpus`, give it {' and '.join(needs)}.")


def _print_lengths(lengths: Sequence[int] | np.ndarray, supervised: Sequence[int] | np.ndarray) -> None:
    rows: list[list[Cell]] = [
        [name, *(int(value) for value in np.percentile(values, [0, 50, 90, 99, 100])), int(np.sum(values))]
        for name, values in (("all", lengths), ("supervised", supervised))
    ]
    Table("", ["tokens per sample", "least", "median", "90%", "99%", "most", "total"], rows).print()
