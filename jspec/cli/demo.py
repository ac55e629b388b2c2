from collections.abc import Sequence

from jspec.cli.parsing import parse
from jspec.evaluation.report.contents import headline
from jspec.workflows.demo import DemoOptions, demo


def main(arguments: Sequence[str]) -> None:
    options = parse(DemoOptions, "demo", arguments)
    headline(demo(options)).print()
    print(f"Plot: {options.out / 'plots/comparison.png'}\nPage: {options.out / 'report.html'}")
