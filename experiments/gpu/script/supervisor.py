"""Hand rows to a worker until the time is up. This process never imports JAX, so it holds none of the card."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from experiments.gpu.script.results import ResultsFile
from experiments.gpu.script.worker import Worker, WorkerDied
from jspec.common.console import say
from jspec.common.errors import JspecError, require
from jspec.storage.files import locked


@dataclass(frozen=True)
class Options:
    out: Path = Path("runs/gpu")
    seconds: float = 570  # So that it ends within a command of ten minutes.
    row_seconds: float = 300  # A kernel that hangs must not take every later command's time too.
    only: Sequence[Sequence[str]] = ()
    retry: bool = False
    rehearse: bool = False

    def __post_init__(self):
        require(0 < self.seconds <= 1e6 and 0 < self.row_seconds <= 1e6, "Limits must be from 0 to 1,000,000 seconds.")

    def selects(self, names):
        return not self.only or any(all(word in " ".join(names) for word in words) for words in self.only)


def load_plan(rehearse):
    """In the worker: what names the machine, and the function that measures each row."""
    from jspec.storage.compile_cache import use_compile_cache

    use_compile_cache()  # The one that the `jspec` command uses, shared by every worker and every later command.
    from experiments.gpu.script import plan

    return plan.machine(rehearse), dict(plan.rows(plan.REHEARSAL if rehearse else plan.FULL))


def supervise(options, load=load_plan):
    """Returns the exit status."""
    deadline = time.monotonic() + options.seconds
    with locked(options.out), Worker(load, options.rehearse) as worker:
        try:
            machine, planned = worker.start(deadline)
        except TimeoutError:
            raise JspecError(f"JAX did not start within {options.seconds:g} s. Raise --seconds.") from None
        results = ResultsFile(options.out, machine, planned)
        chosen = [names for names in planned if options.selects(names)]
        require(chosen, f"No row has those words. The rows are: {'; '.join(map(' '.join, planned))}.")
        left = [names for names in chosen if not results.has(names, only_if_measured=options.retry)]
        say(f"{machine['device']}: {len(left)} of {len(chosen)} rows are left for {results.path}.")
        while left and (figures := _measure(worker, left[0], deadline, options.row_seconds)):
            names = left.pop(0)
            results.add(names, figures)
            print(*names, *(f"{key} {value}" for key, value in figures.items()), sep=" | ", flush=True)
    for name, ratio in results.ratios().items():
        print(f"{name}: {ratio:.2f}")
    if left:
        say(f"The time is up. The same command goes on with the last {len(left)} rows, from: {' | '.join(left[0])}")
    if failed := results.own_failures(chosen):
        say(f"These rows failed, and --retry measures them again: {'; '.join(map(' | '.join, failed))}")
    return int(bool(failed))


def _measure(worker, names, deadline, row_seconds):
    """A row's figures or its failure, or None if the command's time ran out first."""
    try:
        if not worker.is_running:
            worker.start(deadline)
        started = time.monotonic()
        figures = worker.measure(names, min(deadline, started + row_seconds))
    except TimeoutError:
        if time.monotonic() >= deadline:
            return None
        figures = {"failed": f"it took more than {row_seconds:g} s, which --row-seconds allows"}
    except WorkerDied as death:
        figures = {"failed": str(death)}
    return figures | {"seconds, with compiling": round(time.monotonic() - started, 1)}
