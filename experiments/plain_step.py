"""A plain step around context 256, beside the model's matrix products alone.

    python experiments/plain_step.py [TARGET]

The contenders take turns, so that a noisy machine slows all of them alike.
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp

import jspec
from jspec.decode import run_rounds
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.layers import project

CONTEXT, STEPS, TURNS = 256, 16, 15


@jax.jit
def products(model, x):
    """Each product waits for the one before it as in a Llama step, but nothing else is computed."""

    def step(_, x):
        for layer in model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            x = attention.o_proj(attention.q_proj(x) + (attention.k_proj(x) + attention.v_proj(x)).sum())
            x = mlp.down_proj(project(x, mlp.gate_up_weight[...]).sum(axis=-2))
        return x + model.logits(x).sum()

    return jax.lax.fori_loop(0, STEPS, step, x)


def main(name=DEFAULT_TARGET):
    target = jspec.load_target(name, dtype="float32")
    decoder, settings = jspec.build_decoder(target), jspec.Settings(max_new_tokens=STEPS + 1, end_tokens=())
    prompt = [index % target.vocab_size for index in range(CONTEXT - STEPS // 2)]

    def steps(state):
        return run_rounds(decoder, state, STEPS, STEPS)

    contenders = {"the products alone": (lambda x: products(target, x), jnp.ones((1, 1, target.hidden_size)))}
    for length in (512, min(8192, target.max_positions)):
        prefilled = jspec.prefill(decoder, jspec.start(decoder, [prompt], settings, length))
        contenders[f"a step, with a cache of {length}"] = steps, prefilled
    times = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, (run, start) in contenders.items():
            fresh = jax.block_until_ready(jax.tree.map(jnp.copy, start))
            started = time.perf_counter()
            jax.block_until_ready(run(fresh))
            times[name].append((time.perf_counter() - started) / STEPS)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}  # The first turn compiles.
    rows = [[name, 1000 * median, median / medians["the products alone"]] for name, median in medians.items()]
    Table("Median times", ["what", "ms", "times the products"], rows).print()


if __name__ == "__main__":
    main(*sys.argv[1:])
