"""The checks and timings of `run.py`. Each returns its row's figures, or raises."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from experiments.gpu.cards import bandwidth_of
from jspec import decode
from jspec.data.sample import CorpusSample
from jspec.evaluation.toy import TOY_FAMILIES
from jspec.heads.random_weights import GPT_OSS_20B, LLAMA_8B, QWEN3_30B_A3B, QWEN35_9B, random_head_of, random_target
from jspec.models.weights import cast
from jspec.training.features import compute_features
from jspec.training.losses import cross_entropy
from jspec.training.objectives import Objective
from jspec.training.packing import pack
from jspec.training.step import start_learning, train_step
from jspec.workflows.tune import TuneOptions, tune_kernels
from pallas_kernels import self_check
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.tree_attention.tuning import median_seconds

SMALL = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@dataclass(frozen=True)
class Sizes:
    model: dict
    context: int
    attention: list  # Of batch, context and nodes.
    new_tokens: int
    job_layers: int  # Of the main job's target, which is compiled several times over.
    families: dict  # Other targets to time, each with the head that drafts for it.
    checked: tuple  # Families whose rounds are checked, at a toy's size.


# Each batch meets each context, and each size of tree meets each of both.
GRID = [(b, s, (8, 32, 64)[(i + j) % 3]) for i, b in enumerate((1, 8, 64)) for j, s in enumerate((512, 4096, 16_384))]
FAMILIES = {
    "Qwen3.5-9B": (QWEN35_9B, "mtp"),
    "gpt-oss-20b": (GPT_OSS_20B, "eagle3"),
    "Qwen3-30B-A3B": (QWEN3_30B_A3B, "eagle3"),
}
FULL = Sizes(LLAMA_8B, 2048, GRID, 64, 8, FAMILIES, tuple(TOY_FAMILIES)[1:])
REHEARSAL = Sizes(SMALL, 64, [(2, 128, 8)], 6, 1, {"a toy": (SMALL | {"model_type": "mimo"}, "mtp")}, ("mistral",))


def seconds_to_read(size):
    """At the card's peak bandwidth. None if that is not known."""
    bandwidth = bandwidth_of(jax.devices()[0].device_kind)
    return bandwidth and size / bandwidth


def check_kernels(kernel, dtype):
    for training in (False, True):
        failure = self_check.check(kernel, 4, 128, dtype, training)
        assert failure is None, failure
    return {"agrees": True}


def check_rounds(sizes, kernel, dtype, control_flow, family=None):
    """A model drafts for itself, so paths are long. A cache-free pass must find each token the best, or nearly."""
    toy = family and {"model_type": family, "head_dim": 64, **TOY_FAMILIES[family]}
    layers = toy and {"num_hidden_layers": 3 if "layer_types" in toy else 2}
    target = random_target(SMALL | toy | layers if toy else SMALL, dtype)
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target), kernel=kernel, control_flow=control_flow)
    prompts = [np.random.default_rng(0).integers(0, 512, size).tolist() for size in (3, sizes.context // 2 - 2)]
    state = jspec.prefill(decoder, jspec.start(decoder, prompts, jspec.Settings(max_new_tokens=sizes.new_tokens)))
    sequences, worst = rounds_of(decoder, sizes.new_tokens)(state).sequences, 0.0
    for prompt, tokens, length in zip(prompts, np.asarray(sequences.tokens), sequences.length.tolist(), strict=True):
        assert length == len(prompt) + sizes.new_tokens, "decoding stopped early"
        rows = pack([CorpusSample(tokens[:length], (), "")], len(tokens))
        logits = np.asarray(target.logits(compute_features(target, rows, ()))[0, len(prompt) - 1 : length - 1])
        worst = max(worst, (logits.max(axis=1) - logits[range(len(logits)), tokens[len(prompt) : length]]).max())
    assert worst <= {"float32": 1e-4, "bfloat16": 0.1}[dtype], f"a token's logit is {worst} below the best"
    return {"largest logit gap": float(worst)}


def rounds_of(decoder, count, split_k=False):
    """A function that runs `count` rounds, compiled as the engine compiles them. `split_k` leaves XLA's pass on."""
    options = decode.compiler_options(decoder).items()
    run = jax.jit(
        lambda decoder, state: decode.run_rounds(decoder, state, count, count)[0],
        donate_argnums=1,
        compiler_options={name: value for name, value in options if not (split_k and value == "splitk-rewriter")},
    )
    return partial(run, decoder)


def time_attention(workload, measure):
    seconds, found = measure(workload)
    assert workload.agree(found, workload.expected()), "the output is wrong"
    least = seconds_to_read(2 * workload.caches[0][0].nbytes)
    return {"seconds": seconds, "share of bandwidth": least and least / seconds}


def time_gather(workload, kernel):
    path, prefix = jnp.tile(jnp.array([0, 2, 3, 5, 6, 7, 0, 0]), (len(workload.prefix), 1)), workload.prefix
    caches = tuple(jax.tree.leaves(workload.caches))
    found, expected = (gather_paths(caches[:2], prefix, path, one) for one in (kernel, "xla"))
    assert all(jnp.array_equal(*pair) for pair in zip(found, expected, strict=True)), "the output is wrong"
    move = jax.jit(lambda caches: gather_paths(caches, prefix, path, kernel), donate_argnums=0)
    return {"seconds": time_updates(move, jax.tree.map(jnp.copy, caches)), "layers": len(workload.caches)}


def time_updates(update, state):
    held = [state]
    return median_seconds(lambda: held.append(update(held.pop())) or held, repeats=5)


def time_rounds(
    sizes, target, kernel, control_flow="unrolled", arch="eagle3", temperature=0.0, split_k=False, **method
):
    drafter = cast(random_head_of(arch, target), target.dtype).drafter() if arch else "none"
    tree, rounds = {"depth": 7, "nodes": 32, **method} if arch else {}, sizes.new_tokens // 4
    decoder = jspec.build_decoder(target, drafter, kernel=kernel, control_flow=control_flow, **tree)
    settings = jspec.Settings(temperature, top_p=0.9 if temperature else 1, max_new_tokens=16 * sizes.new_tokens)
    # What the caches hold does not change the time, so prefill is left out.
    state = jax.tree.map(
        lambda part: part.advance(sizes.context - 1) if hasattr(part, "advance") else part,
        jspec.start(decoder, [[1] * sizes.context], settings),
        is_leaf=lambda part: hasattr(part, "advance"),
    )
    seconds = time_updates(rounds_of(decoder, rounds, split_k), state) / rounds
    # With experts this is more than a round need read.
    least = seconds_to_read(sum(leaf.nbytes for leaf in jax.tree.leaves(target)) - target.embed_tokens.weight.nbytes)
    return {"seconds": seconds, "times reading the weights": least and seconds / least}


def time_training(sizes, target, kernel, arch="eagle3"):
    head = random_head_of(arch, target)
    objective = Objective(jspec.TrainConfig().build_optimizer(), cross_entropy, 7, remat=True, kernel=kernel)
    rows = pack([CorpusSample(np.arange(sizes.context) % 512, ((0, sizes.context),), "")], sizes.context)
    step = partial(train_step, head=head, target=target, rows=rows, features=None, key=jax.random.PRNGKey(0))
    learned = start_learning(head, objective.optimizer)
    return {"seconds": time_updates(lambda learned: step(learned, objective=objective)[0], learned)}


def main_job(sizes):
    """Tune, then write a corpus, train a head and measure it, all as a user would, with the kernel "auto"."""
    target, seconds = random_target(sizes.model | {"num_hidden_layers": sizes.job_layers}), {}
    prompts, length = np.random.default_rng(0).integers(0, 512, (16, 16)).tolist(), 4 * sizes.new_tokens + 16

    def timed(stage, work):
        started = time.perf_counter()
        result, seconds[f"{stage} seconds, with compiling"] = work(), time.perf_counter() - started
        return result

    shapes = TuneOptions(batch_sizes=(1,), max_lengths=(length,), nodes=(16,), trials=2)
    assert all(found.seconds for found in timed("tune", lambda: list(tune_kernels(target, shapes)))), "tuning failed"
    writing = jspec.CorpusConfig(max_new_tokens=sizes.new_tokens, max_length=length, temperature=1.0)
    corpus = timed(
        "corpus", lambda: jspec.build_corpus(target, 12 * sizes.new_tokens, prompts[2:], writing, batch_size=3)
    )
    config = jspec.TrainConfig(arch_options={"taps": (0, 1, 1)}, steps=sizes.new_tokens, batch_tokens=4 * length)
    with tempfile.TemporaryDirectory() as folder:
        timed("train", lambda: jspec.train(target, corpus, config, out=folder))
        decoder = jspec.build_decoder(target, "eagle", drafter_options={"draft": folder})
    run = decoder, prompts[:2], jspec.Settings(max_new_tokens=sizes.new_tokens), jspec.EngineConfig(max_length=length)
    summary = timed("bench", lambda: jspec.evaluate(*run, baseline=True)).summary
    kept = "acceptance_length", "identical_share", "plain_steps_per_round", "stage_seconds"
    return {"kernel": decoder.kernel, **seconds, **{key: summary[key] for key in kept}}
