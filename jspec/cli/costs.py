from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.errors import require
from jspec.engine.config import EngineConfig
from jspec.evaluation.costs import RoundCosts, require_replaceable
from jspec.evaluation.tables import Cell, Table
from jspec.workflows.options import Decoding


@dataclass(frozen=True, kw_only=True)
class Costs(Decoding):
    """Time a round at several batch sizes and budgets of nodes, so that a report can name the fastest tree."""

    out: Path
    """The JSON file to write."""
    batch_sizes: tuple[int, ...] = (1, 4, 16)
    budgets: tuple[int, ...] = ()
    """Budgets of nodes. The default is the powers of two below --nodes, and that."""
    prompts: str = "builtin"
    """Their lengths should be like those that you will serve."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Costs, "costs", arguments)
    require(command.engine == EngineConfig(), "costs takes no options of the engine. For batches, give --batch-sizes.")
    require_replaceable(command.out)
    costs = RoundCosts.measure(command.load(), command.batch_sizes, command.budgets, command.prompts, command.settings)
    costs.save(command.out)
    budgets = next(iter(costs.seconds.values()))
    rows: list[list[Cell]] = [[size, *(1000 * time for time in own.values())] for size, own in costs.seconds.items()]
    Table("Milliseconds in a round, by nodes", ["batch size", *map(str, budgets)], rows).print()
    say(f"For the fastest trees: jspec report DIR --costs {command.out}")
