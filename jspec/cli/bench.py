import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jspec.cli.parsing import read_flags
from jspec.common.console import say
from jspec.common.errors import require
from jspec.common.options import optional_group
from jspec.evaluation.results import checked_factors
from jspec.report.contents import by_context, headline, labelled, speed_bench, stages
from jspec.servers.client import Endpoint
from jspec.workflows.bench import bench, repeat
from jspec.workflows.options import Run, resolve
from jspec.workflows.served import bench_server


@dataclass(frozen=True, kw_only=True)
class Bench(Run):
    """Measure acceptance and speed on a set of prompts. With --endpoint, measure a running server's acceptance."""

    out: Path
    """The folder for samples.jsonl and summary.json. An interrupted run in it goes on."""
    repeat: Path | None = None
    """Take every option from this earlier run's folder or summary.json."""
    profile: Path | None = None
    """After the run, write a trace of a few more rounds for JAX's profiler to this folder."""
    factor: tuple[str, ...] = ()
    """A factor of your own, such as step=100, for reports."""
    server: Endpoint | None = optional_group(Endpoint, url="endpoint", model="endpoint_model")


def main(arguments: Sequence[str]) -> None:
    given = read_flags(Bench, "bench", arguments)
    command = resolve(Bench, given)
    factors = checked_factors(dict(map(_factor, command.factor)))
    if command.server is not None:
        require(not (command.repeat or command.profile), "A server cannot obey --repeat or --profile. Leave that out.")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The server may be on this very card.
        results = bench_server(command, given, command.server, command.out)
    elif command.repeat is None:
        results = bench(command, command.out, profile=command.profile)
    else:
        others = given.keys() - {"repeat", "out", "profile", "factor"}
        require(not others, "--repeat takes no other options than --out, --profile and --factor.")
        results = repeat(command.repeat, command.out, command.profile)
    if not factors.items() <= results.factors.items():
        (results := results.with_factors(**factors)).save(command.out)
    runs = labelled({"": results})
    for table in (headline(runs), speed_bench(runs), by_context(runs), stages(runs)):
        if table.rows:
            table.print()
    say(f"The results are in {command.out}. For a page of them: jspec report {command.out}")


def _factor(text: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    require(value, f"--factor takes NAME=VALUE, such as step=100, not {text!r}.")
    name = name.replace("-", "_")
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return name, kind(value)
    return name, value
