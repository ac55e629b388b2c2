from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.console import say
from jspec.errors import require
from jspec.evaluation.report.contents import headline, labelled
from jspec.workflows.bench import BenchOptions, bench, repeat


@dataclass(frozen=True, kw_only=True)
class Bench(BenchOptions):
    """Measure acceptance and speed on a set of prompts."""

    out: Path
    """The folder for samples.jsonl and summary.json. An interrupted run in it goes on."""
    repeat: Path | None = None
    """Take every option from this earlier run's folder or summary.json."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Bench, "bench", arguments)
    if options.repeat is None:
        results = bench(options, options.out)
    else:
        bare = parse(Bench, "bench", [f"--out={options.out}", f"--repeat={options.repeat}"])
        require(options == bare, "--repeat takes no other option than --out.")
        results = repeat(options.repeat, options.out)
    headline(labelled({results.manifest["drafter"]["name"]: results})).print()
    say(f"The results are in {options.out}. For a page of them: jspec report {options.out}")
