"""As in a reinforcement-learning loop: the target drifts, acceptance falls, and training on rollouts restores it.

python experiments/rollouts.py [TARGET [HEAD [TOKENS [STEPS]]]]
"""

import re
import sys
from dataclasses import replace

import jax
import numpy as np
import optax
from flax import nnx

import jspec

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", None, "10240", "40"]
name, head_name, tokens, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

# Model-written prompts. Acceptance is measured on the same tasks as the rollouts, with other topics.
TASKS = ["Explain {} to a child.", "List facts about {}.", "Write a story about {}.", "Why do people study {}?"]
TOPICS = """tides bread chess glaciers trains bees maps sleep jazz bridges tea clocks rivers paper owls money
salt kites whales deserts pianos wheels stars soap forests ships ants glass coffee castles snow radio"""
OTHER_TOPICS = "islands honey cameras wolves languages thunder gardens comets"
asked, held_out = ([task.format(x) for x in topics.split() for task in TASKS] for topics in (TOPICS, OTHER_TOPICS))
PIRATE = {"the": "th'", "and": "an'", "of": "o'", "to": "t'", "is": "be", "are": "be", "you": "ye", "for": "fer"}
LENGTH = 112  # Of a row in fine-tuning.


def with_layers(model, layers):
    model = nnx.clone(model)
    model.layers = layers
    return model


def imitation_loss(model, batch):
    return -jspec.score_tokens(model, batch.tokens, batch.is_reply).mean(where=batch.is_reply)


def talk_like_a_pirate(model, samples):
    """In place of policy updates: fine-tune the layers on the model's own replies, reworded."""

    def reworded(sample):
        reply = re.sub(r"\w+", lambda word: PIRATE.get(word[0], word[0]), sample.text)
        ids = model.tokenizer.encode(reply)[: LENGTH - len(sample.prompt_ids)]
        return replace(sample, token_ids=ids)

    optimizer = optax.adam(1e-4)

    @jax.jit
    def update(layers, state, model, batch):
        gradients = jax.grad(lambda layers: imitation_loss(with_layers(model, layers), batch))(layers)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(layers, changes), state

    layers, state = model.layers, optimizer.init(model.layers)
    # Three passes. After only one the model repeats itself, and repeats are easy to draft.
    for at in 3 * list(range(0, len(samples), 4)):
        layers, state = update(layers, state, model, jspec.SampleBatch.of(map(reworded, samples[at : at + 4]), LENGTH))
    return with_layers(model, layers)


def report(stage):
    samples = engine.generate(held_out, jspec.Settings(max_new_tokens=64))
    length = jspec.acceptance_by_version(samples)[engine.version]
    print(f"{stage}: acceptance length {length.value:.2f}, within {np.round(length.interval or [], 2)}")
    print(f"  {samples[3].text[:100]!r}", flush=True)


def rollouts(prompts):
    samples = engine.generate(prompts, jspec.Settings(max_new_tokens=int(tokens) // len(asked)))
    engine.release_memory()  # For the training that follows.
    return samples


target = jspec.load_target(name)
decoder = jspec.build_decoder(target, "eagle", drafter_options={"draft": head_name}, nodes=8)
engine = jspec.Engine(decoder, jspec.EngineConfig(batch_size=16, max_length=256))
report("At the start")

target = talk_like_a_pirate(target, rollouts(asked[:48]))
engine.update_weights(target=target)
report("After the target drifts")

config = jspec.TrainConfig(steps=int(steps), batch_tokens=1024, unroll=2, optimizer="muon", learning_rate=5e-3)
head = jspec.train(target, jspec.Corpus.of(rollouts(asked)), config, init=decoder.drafter.head)
engine.update_weights(drafter=head.drafter())
report("After training on rollouts")
