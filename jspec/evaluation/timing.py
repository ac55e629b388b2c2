"""Where a round's time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax

from jspec import decode
from jspec.common.errors import out_of_memory
from jspec.common.profiling import profiled
from jspec.core.settings import Settings
from jspec.decode import Decoder, State
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine, prefilled
from jspec.engine.programs import Flat
from jspec.evaluation.results import Results
from jspec.storage.files import PathLike

ROUNDS = 9
# The first compiles, which drops every CUDA graph. The second then runs launch by launch, and the third builds them.
WARM_ROUNDS = 3
PROFILED_TOKENS = 32


def _propose(flat: Flat, rest: State, drafter_state: Any) -> Any:
    return decode.propose(flat.decoder, rest.replace(drafter=drafter_state))


@cache
def _stages(**options: Any) -> dict[str, Callable[..., Any]]:
    """Compiled with a real round's options, and given a decoder that is flattened once, as the engine's is."""

    def with_flat(stage: Callable[..., Any]) -> Callable[..., Any]:
        return lambda flat, *arguments: stage(flat.decoder, *arguments)

    return {
        "draft": jax.jit(_propose, donate_argnums=2, compiler_options=options),
        "verify": jax.jit(with_flat(decode.run_target), donate_argnums=1, compiler_options=options),
        "accept": jax.jit(with_flat(decode.accept), compiler_options=options),
        "gather": jax.jit(decode.gather, donate_argnums=0, compiler_options=options),
        "observe": jax.jit(with_flat(decode.observe), donate_argnums=1, compiler_options=options),
    }


def _first_batch(results: Results) -> tuple[list[list[int]], Settings, EngineConfig]:
    """A run's first prompts and its settings, with no stop, so that every row takes part in every round."""
    config, settings = EngineConfig(**results.manifest["engine"]), Settings(**results.manifest["settings"])
    prompts = [sample.prompt_ids for sample in results.samples if sample.turn == 0][: config.batch_size]
    return prompts, replace(settings, end_tokens=(), stop=()), config


@out_of_memory("timing the stages of a round", "Lower batch_size, max_length, prefill_chunk or nodes.")
def stage_seconds(decoder: Decoder, results: Results) -> dict[str, float]:
    """The median seconds of each stage of a round, on the first prompts of a run.

    The stages are compiled apart for this, so their sum is a little above a real round's time.
    """
    prompts, settings, config = _first_batch(results)
    flat, stages = Flat.of(decoder), _stages(**decode.compiler_options(decoder))

    def times_from_the_start(rounds: int, while_unfinished: bool) -> dict[str, list[float]]:
        times = defaultdict(list)

        def timed(stage: str, *arguments: Any) -> Any:
            started = time.perf_counter()
            result = jax.block_until_ready(stages[stage](*arguments))
            times[stage].append(time.perf_counter() - started)
            return result

        state = prefilled(decoder, config, prompts, settings, ROUNDS)
        sequences, cache, drafter_state = jax.block_until_ready((state.sequences, state.cache, state.drafter))
        for _ in range(rounds):
            tree, drafter_state = timed("draft", flat, State(sequences, cache, None, None, state.shared), drafter_state)
            outputs, features, cache = timed("verify", flat, cache, tree)
            path, sequences, emitted, _ = timed("accept", flat, sequences, tree, outputs, state.verifier)
            cache, commit = timed("gather", cache, tree, features, path, emitted.count, sequences.newest)
            drafter_state = timed("observe", flat, drafter_state, commit)
            if not sequences.active.any() and while_unfinished:  # In this order, so that warming compiles the test.
                break
        return times

    times_from_the_start(WARM_ROUNDS, while_unfinished=False)
    times = times_from_the_start(ROUNDS, while_unfinished=True)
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
