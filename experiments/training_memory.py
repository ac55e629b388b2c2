"""XLA's account of the memory of one EAGLE-3 training step at Llama-3.1-8B's shape, compiled for an H100.

    python -m experiments.training_memory [TOKENS [LAYERS]]

It allocates nothing and needs no GPU. `make test-cuda` installs what it needs.
"""

import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jspec
from experiments.gpu.absent_card import compile_for
from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.heads.random_weights import LLAMA_8B, random_target
from jspec.training.losses import cross_entropy
from jspec.training.objectives import Objective
from jspec.training.packing import Rows
from jspec.training.step import start_learning, train_step, without_params


def training_step_bytes(tokens=8192, layers=32, unroll=7, draft_vocab=32_000):
    """For one row, all of it supervised, with the target's weights and its pass over the row."""
    objective = Objective(jspec.TrainConfig().build_optimizer(), cross_entropy, unroll, remat=True, kernel="mosaic")

    def arguments():
        target = random_target(LLAMA_8B | {"num_hidden_layers": layers})
        head = Eagle3(Eagle3Config((0, 1, 2), own_lm_head=True), target, jnp.arange(draft_vocab), nnx.Rngs(0))
        ids, learned = jnp.zeros((1, tokens), jnp.int32), start_learning(head, objective.optimizer)
        return learned, without_params(head), target, Rows(ids, ids, ids, ids > 0), None, jax.random.PRNGKey(0)

    with tempfile.TemporaryDirectory() as dump:
        memory = compile_for(
            "sm_90a", train_step, jax.eval_shape(arguments), Path(dump), (objective,)
        ).memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


if __name__ == "__main__":
    print(f"{training_step_bytes(*map(int, sys.argv[1:])) / 1e9:.1f} GB")
