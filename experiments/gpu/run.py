"""Check and time the kernels and whole rounds on a GPU, with random weights and no network.

    python -m experiments.gpu.run [--rehearse] [--out FILE]

Rows are printed and saved as they come. One that fails says why, and the others go on.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.88")  # PyTorch needs the rest.

import itertools
import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from flax import nnx

import jspec
from experiments.gpu import peers
from experiments.training_memory import LLAMA_8B
from jspec import decode
from jspec.engine.kernels import why_not
from jspec.files import write_json
from jspec.models.corpus import CorpusSample
from jspec.models.eagle import Eagle3, Eagle3Config
from jspec.models.llama import Llama
from jspec.models.weights import cast
from jspec.training.features import compute_features
from jspec.training.losses import cross_entropy
from jspec.training.packing import pack
from jspec.training.step import Learned, Objective, train_step, trainable
from pallas_kernels.gather_path import gather_path
from pallas_kernels.span_attention import span_attention
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.tuning import Workload, median_seconds

BANDWIDTH = 3.35e12  # An H100 SXM's, in bytes per second.
SMALL = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@dataclass(frozen=True)
class Sizes:
    model: dict
    context: int
    attention: list  # Of batch, context and nodes.
    new_tokens: int


# Each batch meets each context, and each size of tree meets each of both.
GRID = [(b, s, (8, 32, 64)[(i + j) % 3]) for i, b in enumerate((1, 8, 64)) for j, s in enumerate((512, 4096, 16_384))]
FULL, REHEARSAL = Sizes(LLAMA_8B, 2048, GRID, 64), Sizes(SMALL, 64, [(2, 128, 8)], 6)


def random_target(config, dtype):
    return jax.jit(lambda: cast(Llama(config, nnx.Rngs(jax.random.key(0, impl="rbg"))), dtype))()


def random_head(target):
    vocabulary = jnp.arange(target.vocab_size // 4)
    return Eagle3(Eagle3Config(taps=(0, 1, 1)), target, vocabulary, nnx.Rngs(0))


def check_rounds(sizes, kernel, dtype):
    """A model drafts for itself, so paths are long. A cache-free pass must find each token the best, or nearly."""
    target = random_target(SMALL, dtype)
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target), kernel=kernel)
    prompts = [np.random.default_rng(0).integers(0, 512, size).tolist() for size in (3, sizes.context // 2 - 2)]
    state = jspec.prefill(decoder, jspec.start(decoder, prompts, jspec.Settings(max_new_tokens=sizes.new_tokens)))
    sequences, worst = decode.run_rounds(decoder, state, sizes.new_tokens, sizes.new_tokens)[0].sequences, 0.0
    for prompt, tokens, length in zip(prompts, np.asarray(sequences.tokens), sequences.length.tolist(), strict=True):
        assert length == len(prompt) + sizes.new_tokens, "decoding stopped early"
        rows = pack([CorpusSample(tokens[:length], (), "")], len(tokens))
        logits = np.asarray(target.logits(compute_features(target, rows, ()))[0, len(prompt) - 1 : length - 1])
        worst = max(worst, (logits.max(axis=1) - logits[range(len(logits)), tokens[len(prompt) : length]]).max())
    assert worst <= {"float32": 1e-4, "bfloat16": 0.1}[dtype], f"a token's logit is {worst} below the best"
    return {"largest logit gap": float(worst)}


def check_training_attention(sizes):
    operands = jax.random.normal(jax.random.key(0), (3, 1, 2, sizes.context, 128), jnp.bfloat16) * 0.3
    last = jnp.arange(sizes.context)[None]

    def total(operands, kernel):
        return sum(
            jnp.sin(part.astype("f4")).sum() for part in span_attention(*operands, last // 50 * 50, last, kernel)
        )

    found, expected = (jax.jit(jax.grad(total), static_argnums=1)(operands, k).astype("f4") for k in ("pallas", "xla"))
    error = float(jnp.abs(found - expected).max() / jnp.abs(expected).max())
    assert error < 0.03, f"the gradient is off by {error}"
    return {"relative error": error}


def time_attention(workload, measure):
    seconds, found = measure(workload)
    assert workload.agree(found, workload.expected()), "the output is wrong"
    return {"seconds": seconds, "share of bandwidth": 2 * workload.caches[0][0].nbytes / seconds / BANDWIDTH}


def time_gather(workload, kernel):
    path, prefix = jnp.tile(jnp.array([0, 2, 3, 5, 6, 7, 0, 0]), (len(workload.prefix), 1)), workload.prefix
    found, expected = (gather_path(*workload.caches[0], prefix, path, one) for one in (kernel, "xla"))
    assert all(jnp.array_equal(*pair) for pair in zip(found, expected, strict=True)), "the output is wrong"
    move = jax.jit(lambda caches: [gather_path(*pair, prefix, path, kernel) for pair in caches], donate_argnums=0)
    return {"seconds": time_updates(move, jax.tree.map(jnp.copy, workload.caches)) / len(workload.caches)}


def time_updates(update, state):
    held = [state]
    return median_seconds(lambda: held.append(update(held.pop())) or held, repeats=5)


def time_rounds(sizes, target, kernel, drafter, **tree):
    decoder, rounds = jspec.build_decoder(target, drafter, kernel=kernel, **tree), sizes.new_tokens // 4
    state = jspec.start(decoder, [[1] * sizes.context], jspec.Settings(max_new_tokens=16 * sizes.new_tokens))
    # What the caches hold does not change the time, so prefill is left out.
    state = jax.tree.map(
        lambda part: part.advance(sizes.context - 1) if hasattr(part, "advance") else part,
        state,
        is_leaf=lambda part: hasattr(part, "advance"),
    )
    seconds = time_updates(lambda state: decode.run_rounds(decoder, state, rounds, rounds)[0], state) / rounds
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(target)) - target.embed_tokens.weight.nbytes
    return {"seconds": seconds, "times reading the weights": seconds / (weights / BANDWIDTH)}


def time_training(sizes, target, head):
    objective = Objective(jspec.TrainConfig().build_optimizer(), cross_entropy, 7, remat=True, kernel="pallas")
    rows = pack([CorpusSample(np.arange(sizes.context) % 512, ((0, sizes.context),), "")], sizes.context)
    step = partial(train_step, head=head, target=target, rows=rows, features=None, key=jax.random.PRNGKey(0))
    learned = Learned(trainable(head), objective.optimizer.init(trainable(head)))
    return {"seconds": time_updates(lambda learned: step(learned, objective=objective)[0], learned)}


def jobs(sizes):
    """Each row's names, and the function that measures it. Checks come first, then what matters most."""
    for kernel, dtype in (("pallas", "float32"), ("pallas", "bfloat16"), ("mosaic", "bfloat16")):
        if not why_not(kernel, random_target(SMALL, dtype)):
            yield ("check rounds", dtype, kernel), partial(check_rounds, sizes, kernel, dtype)
    yield ("check training attention", "bfloat16", "pallas"), partial(check_training_attention, sizes)
    kernels = [kernel for kernel in ("pallas", "mosaic") if not why_not(kernel, random_target(SMALL, "bfloat16"))]
    contenders = {k: partial(Workload.measure, attend=partial(tree_attention, kernel=k)) for k in (*kernels, "xla")}
    contenders |= {"cudnn": partial(peers.cudnn, fold=False), "cudnn folded": partial(peers.cudnn, fold=True)}
    heads = sizes.model["num_attention_heads"], sizes.model["num_key_value_heads"], 128
    for batch, context, nodes in sizes.attention:
        workload, shape = Workload.random(batch, context, nodes, *heads, "bfloat16"), f"{batch} x {context} x {nodes}"
        for name, measure in (contenders | {"flex": peers.flex}).items():
            yield ("attention", shape, name), partial(time_attention, workload, measure)
        for kernel in (*kernels, "xla") if context == sizes.attention[0][1] else ():
            yield ("gather", shape, kernel), partial(time_gather, workload, kernel)
    del workload
    target = random_target(sizes.model, "bfloat16")
    head = random_head(target)
    drafter, shape = jspec.EagleDrafter(cast(head, "bfloat16")), f"context {sizes.context}"
    for kernel in kernels:
        yield ("plain step", shape, kernel), partial(time_rounds, sizes, target, kernel, "none")
        yield ("round", shape, kernel), partial(time_rounds, sizes, target, kernel, drafter, depth=7, nodes=32)
    yield ("training step", shape, "pallas"), partial(time_training, sizes, target, head)


def ratios(rows):
    seconds = {tuple(row["names"]): row["seconds"] for row in rows if "seconds" in row}
    for kernel in ("pallas", "mosaic"):
        leads = []
        for (what, shape, name), own in seconds.items():
            others = [seconds.get((what, shape, peer)) for peer in ("xla", "cudnn", "cudnn folded", "flex")]
            if (what, name) == ("attention", kernel) and any(others):
                leads.append(min(filter(None, others)) / own)
            if (what, name) == ("round", kernel) and ("plain step", shape, name) in seconds:
                yield f"{kernel}: plain steps per round", own / seconds["plain step", shape, name]
        if leads:
            yield f"{kernel}: attention's speed over the best peer's", statistics.geometric_mean(leads)


def main(rehearse: bool = False, out: Path = Path("runs/gpu.json"), seconds: float = 420) -> int:
    """`rehearse` uses tiny sizes, which a CPU can run. No row is started after `seconds`."""
    if not rehearse and jax.default_backend() == "cpu":
        sys.exit("JAX sees no GPU. To try the script anyway, add --rehearse.")
    deadline, rows = time.monotonic() + seconds, []
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "rehearsal": rehearse}
    for names, job in jobs(REHEARSAL if rehearse else FULL):
        try:
            found = job() if time.monotonic() < deadline else {"skipped": "out of time"}
        except Exception as error:  # A peer may refuse a shape, and time on a GPU is too dear to stop for that.
            found = {"failed": f"{type(error).__name__}: {error}"[:300]}
        print(*itertools.chain(names, (f"{key} {value}" for key, value in found.items())), sep=" | ", flush=True)
        rows.append({"names": names, **found})
        write_json(out, {"format_version": 1, **about, "ratios": dict(ratios(rows)), "rows": rows})
    for name, ratio in ratios(rows):
        print(f"{name}: {ratio:.2f}")
    return int(any("failed" in row and row["names"][2] in ("pallas", "mosaic") for row in rows))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
