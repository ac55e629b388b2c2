"""Plain decoding beside transformers in float32, and a step's time against the cache that is allocated.

The contenders take turns on each prompt, so that a noisy machine slows all of them alike.
"""

import time
from collections import Counter

import torch
import transformers

import jspec

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128


class Clock(transformers.StoppingCriteria):
    """Notes when each token is ready."""

    def __init__(self):
        self.times = []

    def __call__(self, ids, scores, **_):
        self.times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool)


target = jspec.load_target(NAME, dtype="float32")
reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
engines = {
    f"jspec, cache of {length}": jspec.Engine(jspec.build_decoder(target), jspec.EngineConfig(max_length=length))
    for length in (256, 8192)
}
for engine in engines.values():
    engine.warm_up()
reference.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False)

# Every step reads all the weights, so no float32 decoder can be faster than a sum over as many numbers.
weights = torch.ones(reference.num_parameters())
seconds, tokens = Counter(), 0
for prompt in jspec.load_prompts("builtin", limit=4):
    ids, clock = target.tokenizer.encode_chat(prompt.turns[0]), Clock()
    output = reference.generate(
        torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False, stopping_criteria=[clock]
    )
    seconds["transformers"] += clock.times[-1] - clock.times[0]
    tokens += len(clock.times) - 1
    started = time.perf_counter()
    for _ in clock.times[1:]:
        weights.sum()
    seconds["only reading the weights"] += time.perf_counter() - started
    for name, engine in engines.items():
        request = engine.submit(ids, jspec.Settings(max_new_tokens=NEW_TOKENS))
        while engine.busy:
            engine.step()
        assert ids + request.token_ids == output[0].tolist(), "The outputs differ."
        seconds[name] += request.stats().seconds_per_token * len(request.rounds)

for name, taken in seconds.items():
    print(f"{name}: {tokens / taken:.1f} tokens/s, {seconds['transformers'] / taken:.2f} times transformers")
