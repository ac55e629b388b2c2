"""The rows of `run.py` that need a whole engine: its pool, shared prefixes, packed prefill and samples."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import jspec
from experiments.gpu.measurements import SMALL, largest_error
from jspec.heads.random_weights import random_target

# The pool holds any one request, but not all that a batch can grow to.
_TIGHT = jspec.EngineConfig(batch_size=4, max_length=256, cache_tokens=640, smaller_batches=())


@dataclass(frozen=True)
class Scenario:
    shared: int  # The tokens with which all prompts begin,
    own: tuple[int, ...]  # and those that each adds.
    new_tokens: int
    happened: Callable  # Of the engine's stats: whether it did what the scenario is for.
    samples: int = 1

    def prompts(self):
        rng = np.random.default_rng(0)
        opening = rng.integers(0, 512, self.shared).tolist()
        return [opening + rng.integers(0, 512, count).tolist() for count in self.own]

    def settings(self):
        temperature = float(self.samples > 1)
        return jspec.Settings(max_new_tokens=self.new_tokens, end_tokens=(), temperature=temperature, logprobs=True)


SCENARIOS = {
    "packed prefill": Scenario(0, (5, 9, 14), 8, lambda stats: stats.prefill_passes == 1),
    "shared prefixes": Scenario(100, (3, 9, 14, 20, 7, 5), 8, lambda stats: stats.prefix_hits > 0),
    "setting back": Scenario(0, (5, 9, 14, 3), 220, lambda stats: stats.set_backs > 0),
    "samples": Scenario(0, (100,), 16, lambda stats: stats.read_tokens < 200, samples=4),
}


def check_engine(sizes, kernel, method, scenario):
    """A pass with no cache must give each token the log-probability that the engine gave it."""
    target, settings, prompts = random_target(SMALL), scenario.settings(), scenario.prompts()
    engine = jspec.Engine(method.decoder(sizes, target, kernel, settings), _TIGHT)
    samples = engine.generate(prompts, settings, samples=scenario.samples)
    replies, logprobs = [one.token_ids for one in samples], [one.logprobs for one in samples]
    assert scenario.happened(engine.stats), f"the engine did not do what this row is for: {engine.stats}"
    assert len({tuple(reply) for reply in replies}) == len(replies), "two replies are the same"
    assert {len(reply) for reply in replies} == {scenario.new_tokens}, "decoding stopped early"
    each = [prompt for prompt in prompts for _ in range(scenario.samples)]
    worst = largest_error(target, each, replies, _TIGHT.max_length, logprobs)
    return {"kernel": engine.decoder.kernel, "largest error": worst}


def time_engine(sizes, target, kernel, method, prompt_length, samples=1, **config):
    """One full batch of 16 rows, sampled, from the first prompt to the last token."""
    settings = jspec.Settings(max_new_tokens=sizes.new_tokens, end_tokens=(), temperature=1.0)
    length = sizes.context + sizes.new_tokens
    config = jspec.EngineConfig(batch_size=16, max_length=length, smaller_batches=(), **config)
    engine = jspec.Engine(method.decoder(sizes, target, kernel, settings), config, lengths=[length] * 16)
    prompts = np.random.default_rng(0).integers(0, 512, (16 // samples, prompt_length)).tolist()
    engine.warm_up()
    started = time.perf_counter()
    engine.generate(prompts, settings, samples=samples)
    figures = {"kernel": engine.decoder.kernel, "seconds": time.perf_counter() - started}
    names = "prefill_seconds", "prefill_passes", "read_tokens", "seconds_per_round", "acceptance_length"
    return figures | {name: getattr(engine.stats, name) for name in names}
