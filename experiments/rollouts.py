"""As in a reinforcement-learning loop: the target drifts, acceptance falls, and training on rollouts restores it.

python experiments/rollouts.py [TARGET [HEAD [TOKENS [STEPS]]]]
"""

import sys

import jax
import numpy as np

import jspec

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", None, "4000", "50"]
name, head_name, tokens, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

target = jspec.load_target(name)
decoder = jspec.build_decoder(target, "eagle", drafter_options={"draft": head_name}, nodes=8)
engine = jspec.Engine(decoder, jspec.EngineConfig(batch_size=4, max_length=512))
prompts = [prompt.turns[0] for prompt in jspec.load_prompts("builtin", 8)]


def report(stage):
    rounds = [
        count for sample in engine.generate(prompts, jspec.Settings(max_new_tokens=48)) for count in sample.rounds
    ]
    print(f"{stage}: acceptance length {np.mean(rounds):.2f}", flush=True)


report("at the start")

# Noise on the layers stands in for policy updates.
rng, drifted = np.random.default_rng(0), jax.tree.map(lambda weight: weight, target)
drifted.layers = jax.tree.map(
    lambda weight: (weight + 0.15 * weight.std() * rng.standard_normal(weight.shape, np.float32)).astype(weight.dtype),
    target.layers,
)
engine.update_weights(target=drifted)
report("after the target drifts")

topics = ["tides", "bread", "chess", "glaciers", "trains", "bees", "maps", "sleep", "jazz", "bridges", "tea", "clocks"]
tasks = ["Explain {} to a child.", "List facts about {}.", "Write a story about {}.", "Why do people study {}?"]
asked = [task.format(topic) for task in tasks for topic in topics]  # None is an evaluation prompt.
samples = engine.generate(asked, jspec.Settings(max_new_tokens=int(tokens) // len(asked)))
engine.release_memory()
config = jspec.TrainConfig(steps=int(steps), batch_tokens=512, unroll=2, sampled_vocab=2048, learning_rate=4e-4)
head = jspec.train(drifted, jspec.Corpus.of(samples), config, init=decoder.drafter.head)
engine.update_weights(drafter=jspec.EagleDrafter(head))
report("after training on rollouts")
