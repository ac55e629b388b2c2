"""Time `jspec report` on 100 simulated cells of Spec-Bench's size: python experiments/report_scale.py"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jspec.storage.files import write_json

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.runs import simulated

PROMPTS, PROMPT_TOKENS, ROUNDS = 480, 400, 56  # That is about 128 new tokens.

with tempfile.TemporaryDirectory() as folder:
    rng, cells = np.random.default_rng(0), []
    for drafter, temperature, nodes in itertools.product("abcde", (0.0, 0.3, 0.7, 1.0), (4, 8, 16, 32, 64)):
        cell = {"drafter": drafter, "temperature": temperature, "nodes": nodes}
        run = simulated(cell, [0.6] * PROMPTS, rng, rounds=ROUNDS, prompt_ids=range(1000, 1000 + PROMPT_TOKENS))
        cells.append({"name": str(cell), "settings": cell, "folder": str(len(cells))})
        run.save(Path(folder, cells[-1]["folder"]))
    write_json(Path(folder, "experiment.json"), {"format_version": 1, "settings": {}, "cells": cells})
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jspec", "report", folder], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # Linux counts in kilobytes.
    print(f"{len(cells)} cells of {PROMPTS} prompts: {time.perf_counter() - started:.0f} s and {peak:.2f} GB")
