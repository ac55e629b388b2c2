"""Rates, and speed-ups with an interval."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jspec.common.console import progress
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt
from jspec.engine.engine import Engine
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import converse

RATIOS = {"speedup": "tokens_per_second", "decode_speedup": "decode_tokens_per_second"}
NOISY = 0.1  # An interval that reaches further than this share from its figure is marked.


def speed_of(engine: Engine, samples: Sequence[Sample], seconds: float) -> dict[str, Any]:
    tokens, stats = sum(len(sample.token_ids) for sample in samples), engine.stats
    decoded = tokens - len(samples)
    return {
        "tokens_per_second": tokens / seconds if tokens else None,
        "decode_tokens_per_second": decoded / (seconds - stats.prefill_seconds) if decoded else None,
        "seconds_per_round": stats.seconds_per_round,
        "compile_seconds": stats.compile_seconds,
        "timed_samples": len(samples),
        "latency": stats.latency(),
    }


def ratios(speed: dict[str, Any], plain: dict[str, Any]) -> dict[str, float]:
    found = {}
    for ratio, rate in RATIOS.items():
        # Rates from a resumed run cover other samples than the baseline's, and do not compare.
        if speed.get(rate) and plain.get(rate) and speed["timed_samples"] == plain["timed_samples"]:
            found[ratio] = speed[rate] / plain[rate]
    if speed.get("seconds_per_round") and plain.get("seconds_per_round"):
        found["plain_steps_per_round"] = speed["seconds_per_round"] / plain["seconds_per_round"]
    return found


def repeated(engines: Sequence[Engine], prompts: Sequence[Prompt], settings: Settings, repeats: int) -> dict[str, Any]:
    """Time the first engine, in turns with the second if there is one, so that a slow spell hits both."""
    # A batch is refilled as it drains, so only single requests can take turns one by one.
    shares = [[prompt] for prompt in prompts] if engines[0].config.batch_size == 1 else [prompts]
    for engine in [*engines, *engines[:-1]]:  # Compiling one engine's programs evicts the other's CUDA graphs.
        engine.warm_up()
        engine.release_memory()
    timings = []
    with progress("Timing", repeats) as update:
        for repeat in range(repeats):
            totals = np.zeros((len(engines), 4))
            for turn, share in enumerate(shares, start=repeat):
                for side in range(len(engines))[:: -1 if turn % 2 else 1]:
                    totals[side] += _timed(engines[side], share, settings)
            rates = [[tokens / seconds, decoded / decoding] for tokens, seconds, decoded, decoding in totals.tolist()]
            timing = dict(zip(RATIOS.values(), rates[0], strict=True))
            for ratio, ours, theirs in zip(RATIOS, *rates, strict=True) if len(rates) > 1 else ():
                timing[ratio] = theirs and ours / theirs
            timings.append(timing)
            update(len(timings))
    return summarise_timings(timings)


def _timed(engine: Engine, prompts: Sequence[Prompt], settings: Settings) -> tuple[int, float, int, float]:
    """Tokens and seconds, with prefill and without."""
    jax.block_until_ready(engine.regain_memory().state)
    prefill, started = engine.stats.prefill_seconds, time.perf_counter()
    lengths = [len(sample.token_ids) for sample, _ in converse(engine, prompts, settings, {}) if sample.ok]
    seconds = time.perf_counter() - started
    decoding = seconds - (engine.stats.prefill_seconds - prefill)
    engine.release_memory()  # Two sets of caches may not fit.
    return sum(lengths), seconds, sum(lengths) - len(lengths), decoding


def summarise_timings(timings: Sequence[dict[str, float]]) -> dict[str, Any]:
    """Each figure's geometric mean, and Student's 95% interval around it."""
    from scipy import stats

    means, intervals = {}, {}
    for key in (key for key in timings[0] if all(timing[key] > 0 for timing in timings)):
        logs = np.log([timing[key] for timing in timings])
        reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
        means[key], *intervals[key] = np.exp(logs.mean() + np.array([0, -reach, reach])).tolist()
    judged = "speedup" if "speedup" in means else "tokens_per_second"
    noisy = judged not in means or intervals[judged][1] / means[judged] > 1 + NOISY
    return means | {"timings": list(timings), "speed_intervals": intervals, "noisy": noisy}
