"""As in a reinforcement-learning loop: the target drifts, acceptance falls, and training on rollouts restores it.

python experiments/rollouts.py [TARGET [HEAD [TOKENS [STEPS]]]]
"""

import re
import sys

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


def with_layers(model, layers):
    model = nnx.clone(model)
    model.layers = layers
    return model


def imitation_loss(layers, model, ids, is_answer):
    def attend(layer, queries, keys, values):
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True)

    hidden, _ = with_layers(model, layers).forward(ids, np.indices(ids.shape)[1], attend)
    losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden[:, :-1]), ids[:, 1:])
    return losses.mean(where=is_answer[:, 1:])


def talk_like_a_pirate(model, samples):
    """In place of policy updates: fine-tune the layers on the model's own answers, reworded."""
    ids, is_answer = np.zeros((len(samples), 112), np.int32), np.zeros((len(samples), 112), bool)
    for row, sample in enumerate(samples):
        answer = re.sub(r"\w+", lambda word: PIRATE.get(word[0], word[0]), sample.text)
        whole = [*sample.prompt_ids, *model.tokenizer.encode(answer)][: ids.shape[1]]
        ids[row, : len(whole)], is_answer[row, len(sample.prompt_ids) : len(whole)] = whole, True
    optimizer = optax.adam(1e-4)

    @jax.jit
    def update(layers, state, *inputs):
        changes, state = optimizer.update(jax.grad(imitation_loss)(layers, *inputs), state)
        return optax.apply_updates(layers, changes), state

    layers, state = model.layers, optimizer.init(model.layers)
    # Three passes. After only one the model repeats itself, and repeats are easy to draft.
    for at in 3 * list(range(0, len(samples), 4)):
        layers, state = update(layers, state, model, ids[at : at + 4], is_answer[at : at + 4])
    return with_layers(model, layers)


def report(stage):
    samples = engine.generate(held_out, jspec.Settings(max_new_tokens=64))
    length = np.mean([count for sample in samples for count in sample.rounds])
    print(f"{stage}: acceptance length {length:.2f}\n  {samples[3].text[:100]!r}", flush=True)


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
engine.update_weights(drafter=jspec.EagleDrafter(head))
report("After training on rollouts")
