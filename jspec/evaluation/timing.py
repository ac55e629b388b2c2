"""Where a round's time goes."""

import statistics
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jspec import decode
from jspec.common.errors import out_of_memory
from jspec.common.profiling import profiled
from jspec.core.settings import Settings
from jspec.decode import Decoder, State
from jspec.engine.config import EngineConfig
from jspec.engine.engine import LOWER_MEMORY, Engine
from jspec.evaluation.results import Results
from jspec.storage.files import PathLike

ROUNDS = 9
PROFILED_TOKENS = 32


@partial(jax.jit, donate_argnums=2)
def _propose(decoder: Decoder, rest: State, drafter_state: Any) -> Any:
    return decode.propose(decoder, rest.replace(drafter=drafter_state))


_verify = jax.jit(decode.run_target, donate_argnums=1)
_accept = jax.jit(decode.accept)
_gather = jax.jit(decode.gather, donate_argnums=0)
_observe = jax.jit(decode.observe, donate_argnums=1)


def _first_batch(results: Results) -> tuple[list[list[int]], Settings, EngineConfig]:
    """A run's first prompts and its settings, with no stop, so that every row takes part in every round."""
    config, settings = EngineConfig(**results.manifest["engine"]), Settings(**results.manifest["settings"])
    prompts = [sample.prompt_ids for sample in results.samples if sample.turn == 0][: config.batch_size]
    return prompts, replace(settings, end_tokens=(), stop=()), config


@out_of_memory("timing the stages of a round", LOWER_MEMORY)
def stage_seconds(decoder: Decoder, results: Results) -> dict[str, float]:
    """The median seconds of each stage of a round, on the first prompts of a run.

    The stages are compiled apart for this, so their sum is a little above a real round's time.
    """
    prompts, settings, config = _first_batch(results)
    state = decode.prefill(decoder, decode.start(decoder, prompts, settings, config.max_length), config.chunk)
    times = defaultdict(list)

    def timed(stage: str, function: Any, *args: Any) -> Any:
        call = function.lower(*args).compile()  # Cached, unless the arguments now lie otherwise on a mesh.
        started = time.perf_counter()
        result = jax.block_until_ready(call(*args))
        times[stage].append(time.perf_counter() - started)
        return result

    sequences, cache, drafter_state = state.sequences, state.cache, state.drafter
    for _ in range(ROUNDS):
        tree, drafter_state = timed("draft", _propose, decoder, State(sequences, cache, None), drafter_state)
        outputs, features, cache = timed("verify", _verify, decoder, cache, tree)
        path, sequences, emitted, _ = timed("accept", _accept, decoder, sequences, tree, outputs, state.verifier)
        cache, commit = timed("gather", _gather, cache, tree, features, path, emitted.count, sequences.newest)
        drafter_state = timed("observe", _observe, decoder, drafter_state, commit)
    medians = {stage: statistics.median(seconds) for stage, seconds in times.items()}
    medians["draft"] += medians.pop("observe")
    return medians


def profile_rounds(decoder: Decoder, results: Results, folder: PathLike) -> None:
    """Trace the start of a run's first prompts again. The profiler would have slowed the run itself."""
    prompts, settings, config = _first_batch(results)
    engine = Engine(decoder, config)
    engine.warm_up()
    with profiled(folder):
        engine.generate(prompts, replace(settings, max_new_tokens=min(settings.max_new_tokens, PROFILED_TOKENS)))
