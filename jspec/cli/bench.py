from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.errors import require
from jspec.evaluation.report.contents import headline, labelled, stages
from jspec.workflows.bench import BenchOptions, bench, repeat


@dataclass(frozen=True, kw_only=True)
class Bench(BenchOptions):
    """Measure acceptance and speed on a set of prompts."""

    out: Path
    """The folder for samples.jsonl and summary.json. An interrupted run in it goes on."""
    repeat: Path | None = None
    """Take every option from this earlier run's folder or summary.json."""
    profile: Path | None = None
    """After the run, write a trace of a few more rounds for JAX's profiler to this folder."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Bench, "bench", arguments)
    if options.repeat is None:
        results = bench(options, options.out, profile=options.profile)
    else:
        bare = parse(Bench, "bench", [f"--out={options.out}", f"--repeat={options.repeat}"])
        require(replace(options, profile=None) == bare, "--repeat takes no other options than --out and --profile.")
        results = repeat(options.repeat, options.out, options.profile)
    runs = labelled({"": results})
    for table in (headline(runs), stages(runs)):
        if table.rows:
            table.print()
    say(f"The results are in {options.out}. For a page of them: jspec report {options.out}")
