from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.models.hub import DEFAULT_TARGET
from jspec.report.contents import headline
from jspec.workflows.demo import demo


@dataclass(frozen=True)
class Demo:
    """Write a corpus, train a new head and diagnose it. Then time the head that ships against plain decoding."""

    out: Path = Path("runs/demo")
    """Finished stages in this folder are reused."""
    target: str = DEFAULT_TARGET
    """A folder, a Hugging Face name, or name@revision."""
    tokens: int = 16_000
    """About how many supervised tokens the corpus has."""
    steps: int = 100
    """Training steps."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Demo, "demo", arguments)
    results = demo(command.out, command.target, command.tokens, command.steps)
    headline(results).print()
    for name, run in results.items():
        if run.manifest["drafter"]["name"] != "none" and (speedup := run.speed.get("decode_speedup")):
            print(f"With the {name}, decoding was {speedup:.2f} times as fast as plain decoding.")
    print(f"Plot: {command.out / 'plots/comparison.png'}\nPage: {command.out / 'report.html'}")
