"""What a round costs on this device, by batch size and budget of nodes."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec import decode
from jspec.build import plain
from jspec.common.console import progress
from jspec.common.errors import JspecError, out_of_memory, require
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN
from jspec.data.encoding import encode
from jspec.data.prompts import PromptSource, load_prompts
from jspec.decode import Decoder
from jspec.engine.programs import Flat, jitted_rounds
from jspec.engine.prompting import start
from jspec.evaluation.results import Results
from jspec.identity import describe, for_settings
from jspec.storage.files import PathLike, read_json, write_json
from jspec.storage.migrations.costs import FORMAT

TURNS, ROUNDS = 5, 4  # Each tree is timed for this many turns of this many rounds.
MAX_BATCH_SIZE, MAX_FILE_BYTES = 16_384, 10**7


@dataclass(frozen=True)
class RoundCosts:
    """The measured time of a round, for `Diagnosis.fastest_trees`."""

    device: str
    """Where it was measured."""
    method: dict[str, Any]
    """The target, drafter, depth and width that it holds for."""
    seconds: dict[int, dict[int, float]]
    """By batch size and then by nodes, where 1 is plain decoding."""

    @classmethod
    @out_of_memory("timing rounds", "Lower the batch sizes.")
    def measure(
        cls, decoder: Decoder, batch_sizes: Sequence[int] = (1,), budgets: Sequence[int] = (),
        prompts: PromptSource = "builtin", settings: Settings | None = None,
    ) -> "RoundCosts":  # fmt: skip
        """Time `decoder` on the first turns of `prompts` under `settings`, at each of `batch_sizes` and each of the
        `budgets` of nodes. Those default to the powers of two below the decoder's own, and that. The trees take turns.
        """
        most = decoder.shape.nodes
        require(decoder.shape != PLAIN, "Costs compare a drafter's trees, so they need a drafter other than 'none'.")
        require(
            batch_sizes and all(1 <= size <= MAX_BATCH_SIZE for size in batch_sizes),
            f"Batch sizes must be from 1 to {MAX_BATCH_SIZE:,}.",
        )
        require(all(1 <= one <= most for one in budgets), f"Budgets must be from 1 to the tree's {most} nodes.")
        budgets = sorted({1, *(budgets or [most, *(2**power for power in range(most.bit_length()))])})
        ids = [encode(decoder.target.origin, prompt) for prompt in load_prompts(prompts)]
        tokens = 1 + (TURNS + 1) * ROUNDS * (decoder.shape.levels + 1)
        endless = replace(settings or Settings(), end_tokens=(), stop=(), max_new_tokens=tokens)
        seconds = {}
        with progress("Timing rounds", len(batch_sizes)) as update:
            for size in batch_sizes:
                seconds[size] = _time(decoder, list(itertools.islice(itertools.cycle(ids), size)), endless, budgets)
                update(len(seconds))
        return cls(jax.devices()[0].device_kind, _method(describe(decoder)), seconds)

    def fits(self, results: Results) -> bool:
        """Whether `results` are of the method that was timed."""
        return _method(results.manifest) == self.method

    def save(self, path: PathLike) -> None:
        """Write them to the JSON file `path`. They replace earlier costs, and no other file."""
        require_replaceable(Path(path))
        write_json(Path(path), FORMAT.header(**vars(self)))

    @classmethod
    def load(cls, path: PathLike) -> "RoundCosts":
        """The costs in the file `path`."""
        is_huge = Path(path).is_file() and Path(path).stat().st_size > MAX_FILE_BYTES
        stored = {} if is_huge else read_json(Path(path))
        if "seconds" in stored:  # Another kind of file has other versions.
            FORMAT.upgrade(stored, Path(path))
        try:
            seconds = {
                int(size): {int(nodes): float(value) for nodes, value in row.items()}
                for size, row in stored["seconds"].items()
            }
            if all(1 in row and min(row.values()) > 0 for row in seconds.values()):
                return cls(stored["device"], stored["method"], seconds)
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise JspecError(f"{path} is not a table of round costs. `jspec costs` writes one.")


def require_replaceable(path: Path) -> None:
    try:
        if path.exists() and (path.is_dir() or path.stat().st_size):
            RoundCosts.load(path)
    except JspecError:
        raise JspecError(f"{path} exists, and is not a table of round costs. Choose another file.") from None


def _method(manifest: Mapping[str, Any]) -> dict[str, Any]:
    names = {"target": manifest["target"]["name"].partition("@")[0], "drafter": manifest["drafter"]["name"]}
    return names | {name: manifest["tree"][name] for name in ("depth", "width")}


def _time(decoder: Decoder, prompts: list[list[int]], settings: Settings, budgets: list[int]) -> dict[int, float]:
    decoder = for_settings(decoder, settings)
    run, occupied = jitted_rounds(**decode.compiler_options(decoder)), np.ones(len(prompts), bool)
    drafting, plainly = (
        (Flat.of(one), decode.prefill(one, start(one, prompts, settings))) for one in (decoder, plain(decoder))
    )
    rule, shape, times = decoder.drafter.growth, decoder.shape, defaultdict(list)
    shapes = {nodes: replace(shape, nodes=nodes) for nodes in budgets}
    if shape.frontier is not None and rule is not None:  # This rule expands fewer nodes for a smaller budget.
        for nodes in budgets[1:]:
            shapes[nodes] = replace(shapes[nodes], frontier=rule.shape(shape.depth, shape.width, nodes).frontier)
    for _, nodes in itertools.product(range(TURNS + 1), budgets):
        # Every tree starts from a copy of the same state, so all meet the same text.
        flat, state = plainly if nodes == 1 else drafting
        state = jax.block_until_ready(jax.tree.map(jax.numpy.copy, state))
        started = time.perf_counter()
        state, log = jax.block_until_ready(
            run(flat, state, occupied, np.int32(ROUNDS), PLAIN if nodes == 1 else shapes[nodes], ROUNDS)
        )
        elapsed, rounds = time.perf_counter() - started, int(log.emitted.count.any(axis=1).sum())
        require(rounds, "These prompts leave too little room in the target's context to time rounds.")
        times[nodes].append(elapsed / rounds)
        if nodes == budgets[-1] and state.sequences.active.all():
            drafting = flat, state
    return {nodes: statistics.median(own[1:]) for nodes, own in times.items()}  # The first turn compiles.
