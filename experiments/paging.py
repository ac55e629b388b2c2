"""What the engine's pages and shared prefixes save: memory for short requests, room for long-tailed ones, and prefill
for the samples of one prompt.
"""

import resource
import statistics
import time
from dataclasses import dataclass, replace

import numpy as np
import tyro

import jspec

SHORT = jspec.Settings(max_new_tokens=8, end_tokens=())


@dataclass(frozen=True)
class Options:
    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    drafter: str = "ngram"
    short_requests: int = 64
    longest: int = 8192
    """The `max_length` of the short requests."""
    rows: int = 8
    """The long-tailed requests get the memory of this many rows of full length."""
    tail: int = 2048
    """Their `max_length`. Their lengths are log-normal, with a median of a tenth of this and a sigma of 1."""
    prompt: int = 1000
    """The tokens of the prompt that is sampled eight times."""
    repeats: int = 3


def engine_for(decoder, batch_size, max_length, **config):
    return jspec.Engine(decoder, jspec.EngineConfig(batch_size, max_length, smaller_batches=(), **config))


def short_requests(decoder, text, options):
    engine = engine_for(decoder, options.short_requests, options.longest)
    samples = engine.generate([text(24) for _ in range(options.short_requests)], SHORT)
    assert all(sample.ok for sample in samples)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # As Linux counts it.
    running = max(call.running for call in engine.stats.calls)
    print(f"{running} short requests at once, with max_length {options.longest}: peak memory {peak / 1e9:.1f} GB")


def long_tail(decoder, text, options):
    """A row of full length has `max_length` slots and the tree's scratch. The pool has that scratch once of itself."""
    count, scratch = 6 * options.rows, decoder.shape.scratch
    slots = options.rows * (options.tail + scratch)
    engine = engine_for(decoder, count, options.tail, cache_tokens=slots - scratch, share_prefixes=False)
    quantiles = [statistics.NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)]
    lengths = np.minimum(options.tail / 10 * np.exp(quantiles), options.tail).astype(int)
    prompts = [text(max(length - SHORT.max_new_tokens, 1)) for length in np.random.default_rng(0).permutation(lengths)]
    requests, held = [engine.submit(prompt, SHORT) for prompt in prompts], []
    while engine.busy:
        engine.step()
        if engine.stats.pages_in_use > 0.8 * engine.stats.pages:
            held.append(sum("started" in request.times and not request.done for request in requests))
    assert all(request.sample().ok for request in requests)
    mean = statistics.mean(held or [count])
    print(
        f"Long-tailed requests, of mean {lengths.mean():.0f} and at most {lengths.max()} tokens, in the memory of "
        f"{options.rows} full rows: {mean:.1f} at once in a full pool, or {mean / options.rows:.1f} times as many"
    )


def eight_samples(decoder, text, options):
    settings, prompt = replace(SHORT, temperature=1, max_new_tokens=1), text(options.prompt)
    engines = {samples: engine_for(decoder, samples, options.prompt + 24) for samples in (1, 8)}
    seconds, passes = {samples: [] for samples in engines}, {}
    for _ in range(1 + options.repeats):  # The first compiles.
        for samples, engine in engines.items():
            engine.flush()
            started, before = time.perf_counter(), engine.stats.prefill_passes
            engine.generate([prompt], settings, samples=samples)
            seconds[samples].append(time.perf_counter() - started)
            passes[samples] = engine.stats.prefill_passes - before
    one, eight = (statistics.median(seconds[samples][1:]) for samples in engines)
    print(
        f"The first tokens of eight samples of {options.prompt} tokens: {eight:.2f} s in {passes[8]} passes, or "
        f"{eight / one:.2f} times one prefill at batch 1, which takes {one:.2f} s in {passes[1]}"
    )


def main(options):
    target, rng = jspec.load_target(options.target), np.random.default_rng(0)
    decoder = jspec.build_decoder(target, options.drafter, nodes=4, coupled=False)
    for measure in (short_requests, long_tail, eight_samples):
        measure(decoder, lambda count: rng.integers(2, target.vocab_size, count).tolist(), options)


if __name__ == "__main__":
    main(tyro.cli(Options))
