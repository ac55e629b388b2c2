"""A replayed cell beside a live one, and how a replay grows with the prompts: replay_speed.py [HEAD]

Times cover the whole of `evaluate`, after a first call has compiled its programs.
"""

import resource
import sys
import time
from dataclasses import replace

import jspec

head = sys.argv[1] if len(sys.argv) > 1 else "shipped"
target, config = jspec.load_target(), jspec.EngineConfig(batch_size=16, max_length=2048)
decoders = {
    "eagle": jspec.build_decoder(target, "eagle", drafter_options={"draft": head}),
    "ngram": jspec.build_decoder(target, "ngram"),
}


def timed(decoder, prompts, config, settings=None, replay=False):
    started = time.perf_counter()
    results = jspec.evaluate(decoder, prompts, settings, config, replay=replay, diagnose="off")
    return time.perf_counter() - started - (results.summary["compile_seconds"] or 0), results.samples


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


short, own = jspec.Settings(max_new_tokens=8), jspec.load_prompts("builtin", 16)
for copies in (1, 10):
    prompts = [jspec.Prompt(index, prompt.turns[:1]) for index, prompt in enumerate(own * copies)]
    small = replace(config, max_length=256, prefill_chunk=32)
    timed(decoders["eagle"], prompts, small, short, replay=True)
    seconds = timed(decoders["eagle"], prompts, small, short, replay=True)[0]
    print(f"{len(prompts)} prompts replay in {seconds:.2f} s, with a peak of {peak_gb():.2f} GB so far", flush=True)

# One prompt from each of Spec-Bench's six groups.
prompts = jspec.load_prompts("spec-bench")[::80]
for name, decoder in decoders.items():
    timed(decoder, prompts, config, replay=True)
    replayed, ours = timed(decoder, prompts, config, replay=True)
    live, theirs = timed(decoder, prompts, replace(config, batch_size=1))
    print(f"{name}: live {live:.1f} s, replay {replayed:.1f} s, {live / replayed:.1f} times, same: {ours == theirs}")
