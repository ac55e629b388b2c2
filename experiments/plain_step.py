"""A plain step around context 256, beside the model's matrix products alone and the speed of the machine's memory.

    python experiments/plain_step.py [TARGET]

The contenders take turns, so that a noisy machine slows all of them alike.
"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from jspec.common.half_width import as_stored, stored
from jspec.decode import run_rounds
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.layers import project

CONTEXT, STEPS, TURNS = 256, 16, 15
READING = "NumPy, reading as many bytes on all cores"


@jax.jit
def products(model, x):
    """Each product waits for the one before it as in a Llama step, but nothing else is computed."""

    def step(_, x):
        for layer in model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            x = attention.o_proj(attention.q_proj(x) + (attention.k_proj(x) + attention.v_proj(x)).sum())
            x = mlp.down_proj(project(x, stored(mlp.gate_up_weight)).sum(axis=-2))
        return x + model.logits(x).sum()

    return jax.lax.fori_loop(0, STEPS, step, x)


def main(name=DEFAULT_TARGET):
    target = jspec.load_target(name, dtype="float32")
    decoder, settings = jspec.build_decoder(target), jspec.Settings(max_new_tokens=STEPS + 1, end_tokens=())
    prompt = [index % target.vocab_size for index in range(CONTEXT - STEPS // 2)]

    def steps(state):
        return run_rounds(decoder, state, STEPS, STEPS)

    weights = sum(array.nbytes for array in jax.tree.leaves(as_stored(target)))
    weights -= 0 if target.lm_head is None else stored(target.embed_tokens.weight).nbytes  # Only one row is read.
    cores = len(os.sched_getaffinity(0))
    parts, threads = np.array_split(np.ones(weights // 4, np.int32), cores), ThreadPoolExecutor(cores)
    contenders = {
        READING: (lambda _: list(threads.map(np.max, parts)), None, 1, weights),
        "the products alone": (
            partial(products, as_stored(target)),
            jnp.ones((1, 1, target.hidden_size)),
            STEPS,
            weights,
        ),
    }
    sizes = target.layer_config
    cached = CONTEXT * len(target.layers) * sizes.kv_heads * 2 * sizes.head_size * 4
    for length in (512, min(8192, target.max_positions)):
        prefilled = jspec.prefill(decoder, jspec.start(decoder, [prompt], settings, length))
        contenders[f"a step, with a cache of {length}"] = steps, prefilled, STEPS, weights + cached
    times = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, (run, start, repeats, _) in contenders.items():
            fresh = jax.block_until_ready(jax.tree.map(jnp.copy, start))
            started = time.perf_counter()
            jax.block_until_ready(run(fresh))
            times[name].append((time.perf_counter() - started) / repeats)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}  # The first turn compiles.
    rates = {name: contenders[name][-1] / median / 1e9 for name, median in medians.items()}
    rows = [[name, 1000 * medians[name], rate, rate / rates[READING]] for name, rate in rates.items()]
    Table(
        f"Median times, with {weights / 1e6:.0f} MB of weights", ["what", "ms", "GB/s", "share of NumPy's"], rows
    ).print()


if __name__ == "__main__":
    main(*sys.argv[1:])
