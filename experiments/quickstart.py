"""Train an EAGLE-3 head and measure it: python experiments/quickstart.py [TARGET [TOKENS [STEPS]]]"""

import sys

import jspec

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", "20000", "120"]
name, tokens, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

target = jspec.load_target(name)
corpus = jspec.build_corpus(target, int(tokens))
head = jspec.train(target, corpus, jspec.TrainConfig(steps=int(steps)))

decoder = jspec.build_decoder(target, head.drafter())
prompts = ["Why is the sea salty?", "Write a haiku about a slow train."]
results = jspec.evaluate(decoder, prompts, jspec.Settings(max_new_tokens=48))

for sample in results.samples:
    print(sample.rounds, repr(sample.text))
print(f"acceptance length: {results.acceptance_length:.2f}")
