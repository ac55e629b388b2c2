"""XLA's account of the memory of one training step at Llama-3.1-8B's shape. It allocates nothing."""

import jax
import jax.numpy as jnp
from flax import nnx

import jspec
from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.heads.random_weights import LLAMA_8B
from jspec.models.families.llama import Llama
from jspec.models.weights import cast
from jspec.training.losses import cross_entropy
from jspec.training.packing import Rows
from jspec.training.step import Learned, Objective, train_step, trainable


def training_step_bytes(tokens=2048, unroll=7, draft_vocab=32_000):
    objective = Objective(jspec.TrainConfig().build_optimizer(), cross_entropy, unroll, remat=True)

    def arguments():
        target = cast(Llama(LLAMA_8B, nnx.Rngs(0)), jnp.bfloat16)
        head = Eagle3(Eagle3Config(own_lm_head=True), target, jnp.arange(draft_vocab), nnx.Rngs(0))
        params, ids = trainable(head), jnp.zeros((1, tokens), jnp.int32)
        learned = Learned(params, objective.optimizer.init(params))
        return learned, head, target, Rows(ids, ids, ids, ids > 0), None, jax.random.PRNGKey(0)

    memory = train_step.lower(*jax.eval_shape(arguments), objective).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


if __name__ == "__main__":
    print(f"{training_step_bytes() / 1e9:.1f} GB on {jax.default_backend()}")
