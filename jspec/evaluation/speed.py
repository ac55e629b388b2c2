"""Rates, and speed-ups with an interval."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jspec.common.console import progress
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt
from jspec.engine.engine import Engine
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import Stopwatch, converse
from jspec.evaluation.estimates import geometric_mean

RATIOS = {"speedup": "tokens_per_second", "decode_speedup": "decode_tokens_per_second"}
NOISY = 0.1  # An interval that reaches further than this share from its figure is marked.


def speed_of(engine: Engine, samples: Sequence[Sample], seconds: float) -> dict[str, Any]:
    tokens, stats = sum(len(sample.token_ids) for sample in samples), engine.stats
    return {
        **_rates(tokens, len(samples), seconds, stats.prefill_seconds),
        "seconds_per_round": stats.seconds_per_round,
        "compile_seconds": stats.compile_seconds,
        "timed_samples": len(samples),
        "latency": stats.latency(),
    }


def _rates(tokens: float, samples: float, seconds: float, prefill_seconds: float) -> dict[str, Any]:
    decoded = tokens - samples  # Each sample's first token comes from prefill.
    return {
        "tokens_per_second": tokens / seconds if tokens else None,
        "decode_tokens_per_second": decoded / (seconds - prefill_seconds) if decoded else None,
    }


def ratios(speed: dict[str, Any], plain: dict[str, Any]) -> dict[str, float]:
    found = {}
    for ratio, rate in RATIOS.items():
        # Rates from a resumed run cover other samples than the baseline's, and do not compare.
        if speed.get(rate) and plain.get(rate) and speed.get("timed_samples") == plain.get("timed_samples"):
            found[ratio] = speed[rate] / plain[rate]
    if speed.get("seconds_per_round") and plain.get("seconds_per_round"):
        found["plain_steps_per_round"] = speed["seconds_per_round"] / plain["seconds_per_round"]
    return found


def repeated(engines: Sequence[Engine], prompts: Sequence[Prompt], settings: Settings, repeats: int) -> dict[str, Any]:
    """Time the first engine, in turns with the second if there is one, so that a slow spell hits both."""
    # A batch is refilled as it drains, so only single requests can take turns one by one.
    # Each turn starts with empty caches, so requests that draft from each other must also stay together.
    are_apart = engines[0].config.batch_size == 1 and not engines[0].decoder.rows_interact
    by_prompt = [[*own] for _, own in itertools.groupby(prompts, lambda prompt: prompt.id)]  # Samples share a prefill.
    shares = by_prompt if are_apart else [prompts]
    # Compiling one engine's programs evicts the other's CUDA graphs. The last still holds its memory, so it is first.
    for engine in [*reversed(engines), *engines[1:]]:
        engine.warm_up()
        engine.release_memory()
    timings = []
    with progress("Timing", repeats) as update:
        for repeat in range(repeats):
            totals = np.zeros((len(engines), 4))
            for turn, share in enumerate(shares, start=repeat):
                for side in range(len(engines))[:: -1 if turn % 2 else 1]:
                    totals[side] += _timed(engines[side], share, settings)
            ours, *plain = (_rates(*side) for side in totals.tolist())
            timings.append(ours | (ratios(ours, plain[0]) if plain else {}))
            update(len(timings))
    return summarise_timings(timings)


def _timed(engine: Engine, prompts: Sequence[Prompt], settings: Settings) -> tuple[int, int, float, float]:
    """The arguments of `_rates`."""
    jax.block_until_ready(engine.regain_memory().state)
    prefill, watch = engine.stats.prefill_seconds, Stopwatch()
    lengths = [len(one.token_ids) for one, _ in converse(engine, prompts, settings, {}, watch=watch) if one.ok]
    engine.release_memory()  # Two sets of caches may not fit, and the next timing must not begin from these prefixes.
    return sum(lengths), len(lengths), watch.seconds, engine.stats.prefill_seconds - prefill


def summarise_timings(timings: Sequence[dict[str, float]]) -> dict[str, Any]:
    """Each figure's geometric mean, and Student's 95% interval around it."""
    keys = [key for key in timings[0] if all(timing.get(key) for timing in timings)]
    found = {key: geometric_mean([timing[key] for timing in timings]) for key in keys}
    means: dict[str, Any] = {key: one.value for key, one in found.items()}
    intervals = {key: list(one.interval) for key, one in found.items() if one.interval}
    judged = "speedup" if "speedup" in means else "tokens_per_second"
    noisy = judged not in intervals or intervals[judged][1] / means[judged] > 1 + NOISY
    return means | {"timings": list(timings), "speed_intervals": intervals, "noisy": noisy}
