"""As in a reinforcement-learning loop: the target drifts, acceptance falls, and the head is trained on rollouts.

python experiments/rollouts.py [TARGET [HEAD [TOKENS [STEPS]]]]
"""

import sys

import jax
import numpy as np

import jspec

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", None, "6000", "40"]
name, head_name, tokens, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

target = jspec.load_target(name)
decoder = jspec.build_decoder(target, "eagle", drafter_options={"draft": head_name}, nodes=8)
engine = jspec.Engine(decoder, jspec.EngineConfig(batch_size=4, max_length=512))

# Model-written prompts. Acceptance is measured on the same tasks as the rollouts, with other topics.
tasks = ["Explain {} to a child.", "List facts about {}.", "Write a story about {}.", "Why do people study {}?"]
topics = ["tides", "bread", "chess", "glaciers", "trains", "bees", "maps", "sleep"]
topics += ["jazz", "bridges", "tea", "clocks", "rivers", "paper", "owls", "money"]
asked = [task.format(topic) for task in tasks for topic in topics]
held_out = [task.format(topic) for task in tasks for topic in ("volcanoes", "bicycles", "libraries", "rain")]


def report(stage):
    rounds = [
        count for sample in engine.generate(held_out, jspec.Settings(max_new_tokens=48)) for count in sample.rounds
    ]
    print(f"{stage}: acceptance length {np.mean(rounds):.2f}", flush=True)


report("at the start")

# Noise on the final norm stands in for policy updates: the target prefers other words, and still writes sentences.
rng, drifted = np.random.default_rng(0), jax.tree.map(lambda weight: weight, target)
drifted.norm = jax.tree.map(
    lambda weight: (weight * (1 + 0.3 * rng.standard_normal(weight.shape, np.float32))).astype(weight.dtype),
    target.norm,
)
engine.update_weights(target=drifted)
report("after the target drifts")

samples = engine.generate(asked, jspec.Settings(max_new_tokens=int(tokens) // len(asked)))
engine.release_memory()
config = jspec.TrainConfig(steps=int(steps), batch_tokens=1024, unroll=2, optimizer="muon", learning_rate=2e-3)
head = jspec.train(drifted, jspec.Corpus.of(samples), config, init=decoder.drafter.head)
engine.update_weights(drafter=jspec.EagleDrafter(head))
report("after training on rollouts")
