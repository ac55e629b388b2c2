"""How long `jspec generate` takes to print its first token, and to finish, with warm caches.

    python experiments/start_up.py [OTHER_CHECKOUT ...]

This checkout and the others take turns, so that a noisy machine slows all of them alike.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from jspec.evaluation.tables import Table

TURNS = 3
RUN = "import sys; {}from jspec.cli import main; sys.exit(main(['generate', 'Why is the sea salty?']))"
HIDE_TORCH = (
    "from importlib.machinery import PathFinder; find = PathFinder.find_spec; "
    "PathFinder.find_spec = lambda name, *rest: None if name == 'torch' else find(name, *rest); "
)
SCRIPTS = {"as installed": RUN.format(""), "hidden": RUN.format(HIDE_TORCH)}


def seconds(folder, script):
    started = time.perf_counter()
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        first = time.perf_counter() - started
        process.stdout.read()
    assert process.returncode == 0, f"jspec generate failed in {folder}"
    return first, time.perf_counter() - started


if __name__ == "__main__":
    times = {(folder, torch): [] for folder in (Path(__file__).parents[1], *sys.argv[1:]) for torch in SCRIPTS}
    for _ in range(1 + TURNS):  # The first turn fills the caches.
        for (folder, torch), found in times.items():
            found.append(seconds(folder, SCRIPTS[torch]))
    rows = [[*map(str, key), *map(statistics.median, zip(*found[1:], strict=True))] for key, found in times.items()]
    Table("Median seconds", ["checkout", "PyTorch", "first token", "whole answer"], rows).print()
