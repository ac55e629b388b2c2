"""How evenly data parallelism divides a training step, and how exact its gradient is in bfloat16.

    XLA_FLAGS=--xla_force_host_platform_device_count=8 python -m experiments.training_parallel

The step is compiled for virtual devices and never run, so it needs no GPU and little memory.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import jspec
from experiments.gpu.hlo_text import Program
from experiments.gpu.programs import random_head_of
from jspec.common.sharding import DATA, make_mesh, scattered
from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.heads.random_weights import LLAMA_8B, random_target
from jspec.models.weights import cast
from jspec.training.chunks import summed_in_chunks
from jspec.training.losses import LOSSES, Prediction, cross_entropy
from jspec.training.objectives import Objective
from jspec.training.packing import Rows
from jspec.training.step import start_learning, train_step, without_params

# With so few layers, the target's pass, which is easy to divide, hides nothing of the head's.
SHAPE = LLAMA_8B | {"num_hidden_layers": 2}
RUNS = ("eagle3", "adamw"), ("eagle3", "muon"), ("mtp", "adamw"), ("dspark", "adamw")


def lowered_step(arch, optimizer, devices, shape=SHAPE, rows=8, length=2048, unroll=7, dtype="bfloat16"):
    """One step on `rows` rows in all, with the target's pass over them."""
    mesh, found = make_mesh(devices), {}

    def arguments():
        head, ids = random_head_of(arch, target := random_target(shape, dtype)), jnp.zeros((rows, length), jnp.int32)
        found["objective"] = Objective(optimizer, LOSSES[head.default_loss], head.predicted_tokens or unroll)
        return start_learning(head, optimizer), without_params(head), target, Rows(ids, ids, ids, ids > 0)

    def laid_out(tree, sharding_of):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(x)), tree)

    learned, head, target, batch = jax.eval_shape(arguments)
    if mesh is not None:
        target.mesh = mesh
        learned = laid_out(learned, lambda x: scattered(mesh, x.shape))
        head, target = laid_out((head, target), lambda _: NamedSharding(mesh, PartitionSpec()))
        batch = laid_out(batch, lambda _: NamedSharding(mesh, PartitionSpec(DATA)))
    return train_step.lower(learned, head, target, batch, None, np.zeros(2, np.uint32), found["objective"])


def operations(lowered):
    """Those of the matrix products that one device runs. XLA's own analysis would count a loop's body only once."""
    program = Program(lowered.compile().as_text())

    def within(computation):
        total = 0
        for one in program.computations[computation]:
            inner = sum(map(within, one.called + re.findall(r"to_apply=%([\w.-]+)", one.attributes)))
            if one.opcode == "while" and inner:
                inner *= int(re.search(r"known_trip_count\W+n\W+(\d+)", one.attributes)[1])
            total += program.operations(one) if one.opcode == "dot" else inner
        return total

    return within(program.entry)


def share_of_each_device(arch, optimizer, devices, **sizes):
    """Its arithmetic, as a multiple of an even share of what one device would do."""
    one, many = (operations(lowered_step(arch, optimizer, count, **sizes)) for count in (1, devices))
    return many / (one / devices)


def gradient_errors(chunks=1024, tokens=8):
    """For each of the output weights, how far its gradient in bfloat16 is from float32's, relative to its norm."""
    shape = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 8}
    rng = np.random.default_rng(0)
    states = jnp.asarray(rng.normal(size=(chunks * tokens, 64)), jnp.bfloat16)
    # As in real text, a few tokens are likely everywhere, so the chunks' gradients add up and do not cancel.
    wanted = jnp.asarray(rng.normal(size=(len(states), 256)) - np.log(np.arange(1, 257)), jnp.float32)

    def loss(head, states, wanted):
        return cross_entropy(Prediction(head.logits(states), states), Prediction(wanted, states)).sum()

    @jax.jit
    def gradients(states, wanted):
        head = Eagle3(Eagle3Config((0,), own_lm_head=True), random_target(shape), None, nnx.Rngs(0))
        head = cast(head, jnp.bfloat16)  # So that both dtypes start from the same numbers.
        chunked = jax.grad(lambda head: summed_in_chunks(loss, head, (states + 1, wanted), chunks))(head)
        dense = jax.grad(loss)(cast(head, jnp.float32), (states + 1).astype(jnp.float32), wanted)
        return {name: [getattr(one, name).weight[...] for one in (chunked, dense)] for name in ("lm_head", "norm")}

    return {
        name: float(np.linalg.norm(np.asarray(narrow, np.float32) - wide) / np.linalg.norm(wide))
        for name, (narrow, wide) in gradients(states, wanted).items()
    }


if __name__ == "__main__":
    for name, error in gradient_errors().items():
        print(f"Over 1,024 chunks in bfloat16, the gradient of {name} is {error:.2%} from float32's.", flush=True)
    count = jax.device_count()
    for arch, name in RUNS:
        share = share_of_each_device(arch, jspec.TrainConfig(optimizer=name).build_optimizer(), count)
        print(f"{arch} with {name}: each of {count} devices does {share:.3f} times an even share.", flush=True)
