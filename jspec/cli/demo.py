from collections.abc import Sequence

from jspec.cli.parsing import parse
from jspec.report.contents import headline
from jspec.workflows.demo import DemoOptions, demo


def main(arguments: Sequence[str]) -> None:
    options = parse(DemoOptions, "demo", arguments)
    results = demo(options)
    headline(results).print()
    for name, run in results.items():
        if run.manifest["drafter"]["name"] != "none" and (speedup := run.speed.get("decode_speedup")):
            print(f"With the {name}, decoding was {speedup:.2f} times as fast as plain decoding.")
    print(f"Plot: {options.out / 'plots/comparison.png'}\nPage: {options.out / 'report.html'}")
