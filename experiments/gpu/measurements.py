"""The checks and timings of `run.py`. Each returns its row's figures, or raises."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jspec
from experiments.gpu import peers
from experiments.gpu.cards import bandwidth_of
from experiments.gpu.programs import random_head_of, with_layers
from jspec import decode
from jspec.data.sample import CorpusSample
from jspec.devices.kernel_checks import remembered_check
from jspec.devices.kernels import resolve_kernel
from jspec.engine.programs import Flat
from jspec.heads.eagle import Eagle1, Eagle1Config
from jspec.heads.random_weights import LLAMA_8B, random_target
from jspec.identity import for_settings
from jspec.models.weights import cast
from jspec.training.features import compute_features
from jspec.training.losses import cross_entropy
from jspec.training.objectives import Objective
from jspec.training.packing import pack
from jspec.training.step import start_learning, train_step
from pallas_kernels.checks.tuning import median_seconds
from pallas_kernels.gather_path import gather_paths

SMALL = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


class Method:
    """A drafter, by its name or its head's architecture, with a head's `window` and options for `build_decoder`."""

    def __init__(self, drafter, window=None, **options):
        self._drafter, self._window, self._options = drafter, window, options

    def decoder(self, sizes, target, kernel, settings):
        """As `evaluate` would run it under `settings`."""
        if self._drafter == "none":
            return jspec.build_decoder(target, kernel=kernel)
        parts = [self._random_drafter(name, target) for name in self._drafter.split("+")]
        drafter = jspec.MergedDrafter(*parts) if len(parts) > 1 else parts[0]
        return for_settings(jspec.build_decoder(target, drafter, kernel=kernel, **sizes.tree | self._options), settings)

    def _random_drafter(self, name, target):
        if name == "model":  # The target drafts for itself, so paths are long.
            return jspec.ModelDrafter(target, target)
        if name in ("ngram", "shared ngram"):
            return jspec.NgramDrafter(jspec.NgramConfig(shared_tokens=None if name == "ngram" else 65_536))
        head = cast(_random_head(name, target), target.dtype)
        return (head.within(self._window, keep_first=4) if self._window else head).drafter()


def _random_head(arch, target):
    return Eagle1(Eagle1Config(), target, None, nnx.Rngs(0)) if arch == "eagle1" else random_head_of(arch, target)


def seconds_to_read(size):
    """At the card's peak bandwidth. None if that is not known."""
    bandwidth = bandwidth_of(jax.devices()[0].device_kind)
    return bandwidth and size / bandwidth


def check_kernels(config, kernel, purpose):
    """The result is remembered, so the later rows' "auto" need not check again."""
    shapes = jax.eval_shape(lambda: random_target(with_layers(config, 2)))
    failure = remembered_check(kernel, shapes, training=purpose == "training", again=True)
    assert failure is None, failure
    return {"agrees": True}


def check_rounds(sizes, config, dtype, kernel, method):
    """A cache-free pass must find each token that the rounds emitted the best, or nearly."""
    target = random_target(config, dtype)
    prompts = [np.random.default_rng(0).integers(0, 512, size).tolist() for size in (3, sizes.context // 2 - 2)]
    settings = jspec.Settings(max_new_tokens=sizes.new_tokens, end_tokens=())
    decoder = method.decoder(sizes, target, kernel, settings)
    state = jspec.prefill(decoder, jspec.start(decoder, prompts, settings))
    sequences = rounds_of(decoder, sizes.new_tokens)(state).sequences
    assert sequences.length.tolist() == [len(prompt) + sizes.new_tokens for prompt in prompts], "decoding stopped early"
    worst = largest_error(target, prompts, sequences.outputs(), sequences.tokens.shape[1])
    return {"kernel": decoder.kernel, "largest logit gap": worst}


def largest_error(target, prompts, replies, row_length, logprobs=None):
    """Against a pass with no cache: the error of `logprobs`, or else how far a token's logit is below the best."""
    worst = 0.0
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        rows = pack([CorpusSample(np.array([*prompt, *reply]), (), "")], row_length)
        logits = target.logits(compute_features(target, rows, ()))
        scores = np.asarray(jax.nn.log_softmax(logits))[0, len(prompt) - 1 :][: len(reply)]
        expected = logprobs[index] if logprobs else scores.max(axis=1)
        # Python's max would drop a NaN.
        worst = np.maximum(worst, np.abs(scores[range(len(reply)), reply] - expected).max())
    assert worst <= {"float32": 1e-4, "bfloat16": 0.1}[target.dtype.name], f"a token's logit is off by {worst}"
    return float(worst)


def rounds_of(decoder, count, split_k=False):
    """A function that runs `count` rounds, compiled as the engine compiles them. `split_k` leaves XLA's pass on."""
    options = dict(decode.compiler_options(decoder))
    if split_k and options:
        options["xla_disable_hlo_passes"] = options["xla_disable_hlo_passes"].replace("splitk-rewriter,", "")
    run = jax.jit(
        lambda flat, state: decode.run_rounds(flat.decoder, state, count, count)[0],
        donate_argnums=1,
        compiler_options=options,
    )
    return partial(run, Flat.of(decoder))


def time_attention(workload, measure):
    seconds, found = measure(workload)
    assert workload.agree(found, workload.expected()), "the output is wrong"
    least = seconds_to_read(workload.pools[0].nbytes)
    return {"seconds": seconds, "share of bandwidth": least and least / seconds}


def time_flex(workload):
    return time_attention(workload, peers.flex) if importlib.util.find_spec("torch") else {"skipped": "no PyTorch"}


def time_gather(workload, kernel):
    path, prefix = jnp.tile(jnp.array([0, 2, 3, 5, 6, 7, 0, 0]), (len(workload.prefix), 1)), workload.prefix
    pools, table = tuple(workload.pools), workload.table
    found, expected = (gather_paths(pools[:2], table, prefix, path, one) for one in (kernel, "xla"))
    assert all(jnp.array_equal(*pair) for pair in zip(found, expected, strict=True)), "the output is wrong"
    move = jax.jit(lambda pools: gather_paths(pools, table, prefix, path, kernel), donate_argnums=0)
    return {"seconds": time_updates(move, jax.tree.map(jnp.copy, pools))[0], "layers": len(pools)}


def time_updates(update, state):
    """The median seconds of `state = update(state)`, and the last state."""
    held = [jax.block_until_ready(update(state))]  # This compiles. The next, also untimed, builds the CUDA graphs.
    return median_seconds(lambda: held.append(update(held.pop())) or held, repeats=5), held[0]


def time_rounds(sizes, target, kernel, method, sampled=False, split_k=False):
    rounds = sizes.new_tokens // 4
    room = 8 * rounds * (sizes.tree["depth"] + 1)  # For every call, even if each round takes a whole path.
    sampling = {"temperature": 1.0, "top_p": 0.9} if sampled else {}
    settings = jspec.Settings(max_new_tokens=room, end_tokens=(), **sampling)
    decoder = method.decoder(sizes, target, kernel, settings)
    # What the caches hold does not change the time, so prefill is left out.
    state = jax.tree.map(
        lambda part: part.advance(sizes.context - 1) if hasattr(part, "advance") else part,
        jspec.start(decoder, [[1] * sizes.context], settings),
        is_leaf=lambda part: hasattr(part, "advance"),
    )
    seconds, state = time_updates(rounds_of(decoder, rounds, split_k), state)
    assert state.sequences.active.all(), "the row ended, so some rounds did no work"
    # With experts this is more than a round need read.
    least = seconds_to_read(sum(leaf.nbytes for leaf in jax.tree.leaves(target)) - target.embed_tokens.weight.nbytes)
    seconds /= rounds
    return {"kernel": decoder.kernel, "seconds": seconds, "times reading the weights": least and seconds / least}


def time_training(sizes, target, kernel, arch):
    head, kernel = random_head_of(arch, target), resolve_kernel(kernel, target, training=True)
    unroll = head.predicted_tokens or sizes.tree["depth"]
    objective = Objective(jspec.TrainConfig().build_optimizer(), cross_entropy, unroll, remat=True, kernel=kernel)
    rows = pack([CorpusSample(np.arange(sizes.context) % 512, ((0, sizes.context),), "")], sizes.context)
    step = partial(train_step, head=head, target=target, rows=rows, features=None, key=jax.random.PRNGKey(0))
    learned = start_learning(head, objective.optimizer)
    return {"kernel": kernel, "seconds": time_updates(lambda one: step(one, objective=objective)[0], learned)[0]}
