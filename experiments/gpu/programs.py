"""The arguments of the programs in the launch budget, as shapes that take no memory."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

import jspec
from jspec.cache.keys_values import KVCache
from jspec.cache.spec import map_with_axes
from jspec.common.sharding import split
from jspec.heads.assistant import Assistant, AssistantConfig
from jspec.heads.block import BlockHead, DFlashConfig, DSparkConfig
from jspec.heads.dflash2 import DFlash2, DFlash2Config
from jspec.heads.mtp import Mtp, MtpConfig
from jspec.heads.random_weights import LLAMA_8B, random_head, random_target
from jspec.models.weights import cast, named_variables
from jspec.training.losses import cross_entropy
from jspec.training.objectives import Objective
from jspec.training.packing import Rows
from jspec.training.step import start_learning, train_step, without_params

CONTEXT, CHUNK, DEPTH, NODES = 2048, 512, 7, 32
QWEN3_8B = LLAMA_8B | {"model_type": "qwen3", "vocab_size": 151_936, "intermediate_size": 12_288, "head_dim": 128}
QWEN3_8B |= {"num_hidden_layers": 36, "max_position_embeddings": 40_960, "rope_theta": 1_000_000}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GEMMA4_E2B = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
# transformers' defaults for these are the sizes of Qwen3.5-9B, gpt-oss, GLM-4.7-Flash and SmolLM3-3B.
QWEN35_9B = {"model_type": "qwen3_5_text", "num_hidden_layers": 32}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
GLM47_FLASH = {"model_type": "glm4_moe_lite", "num_hidden_layers": 47, "num_nextn_predict_layers": 1}
SMOLLM3_3B = {"model_type": "smollm3", "num_hidden_layers": 36}


def with_layers(config, layers):
    """The model cut to at most so many layers, among which is each of its kinds."""
    if layers >= config["num_hidden_layers"]:
        return config
    kinds = {
        "qwen3_5_text": {"layer_types": ["linear_attention"] * (layers - 1) + ["full_attention"]},
        "gemma4_text": {
            "layer_types": ["sliding_attention"] + ["full_attention"] * (layers - 1),
            "num_kv_shared_layers": max(layers - 2, 0),
        },
    }
    return config | {"num_hidden_layers": layers} | kinds.get(config.get("model_type"), {})


def random_head_of(arch, target):
    """In float32. A block head has the published shape, but no more layers than the target."""
    if arch == "eagle3":
        return random_head(target)
    if arch == "mtp":
        return Mtp(MtpConfig(), target, nnx.Rngs(0))
    if arch == "assistant":
        return Assistant(AssistantConfig(heads=4, clusters=min(2048, target.vocab_size // 8)), target, nnx.Rngs(0))
    layers = min(5, len(target.layers))
    if arch == "dflash2":
        config = DFlash2Config(layers=layers, taps=tuple(range(layers)), windows=(2048,) * layers)
        return DFlash2(config, target, None, nnx.Rngs(0))
    config = (DSparkConfig if arch == "dspark" else DFlashConfig)(layers=layers, taps=tuple(range(layers)))
    return BlockHead(config, target, None, nnx.Rngs(0))


def random_decoder(config, arch, coupled=False, node_budget=None, window=None, with_ngrams=False):
    """As on an H100. Call it under `eval_shape`."""
    target, tree = random_target(config), {"depth": DEPTH, "nodes": NODES, "node_budget": node_budget} if arch else {}
    head = arch and cast(random_head_of(arch, target), "bfloat16")
    drafter = (head.within(window, keep_first=4) if window else head).drafter() if arch else "none"
    drafter = jspec.MergedDrafter(drafter, jspec.NgramDrafter()) if with_ngrams else drafter
    with mock.patch.object(Assistant, "check_fits"):  # It reads weights, and here they are only shapes.
        decoder = jspec.build_decoder(target, drafter, kernel="xla", control_flow="unrolled", coupled=coupled, **tree)
    return decoder.replace(kernel="mosaic")


def decoding(config, batch, arch, mesh=None, **method):
    """A decoder and its state. On a `mesh`, they are split as `load_target` and the engine split them."""

    def build():
        decoder = random_decoder(config, arch, **method).replace(mesh=mesh)
        return decoder, jspec.start(decoder, [[2, 3]] * batch, jspec.Settings(), CONTEXT)

    decoder, state = jax.eval_shape(build)
    return (decoder, state) if mesh is None else _split_over(mesh, decoder, state)


def _split_over(mesh, decoder, state):
    def along(array, axes):
        sharding = NamedSharding(mesh, split(mesh, array.shape, *axes))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    for name, variable in named_variables(decoder.target).items():
        variable.set_value(along(variable.get_value(), decoder.target.mesh_axes(name)))
    return decoder, map_with_axes(along, state)


def training(config, batch, arch, tokens=CONTEXT, unroll=7):
    """The step, its arguments and its objective, on rows of `tokens`. The default is the `large` recipe's."""
    objective = Objective(jspec.TrainConfig().build_optimizer(), cross_entropy, unroll, remat=True, kernel="mosaic")

    def build():
        head, ids = random_head_of(arch, target := random_target(config)), jnp.zeros((batch, tokens), jnp.int32)
        learned, rows = start_learning(head, objective.optimizer), Rows(ids, ids, ids, ids > 0)
        return learned, without_params(head), target, rows, None, jax.random.PRNGKey(0)

    return train_step, jax.eval_shape(build), (objective,)


def bytes_in(tree):
    """On one card."""

    def shape(leaf):
        return leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape

    return sum(math.prod(shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def must_read(decoder, state):
    """The weights and the full caches that a round cannot do without. Of an embedding it needs only a few rows.

    All experts are counted, which a tree of 32 nodes can reach.
    """
    target = decoder.target
    embeddings = [one.get_value() for name, one in named_variables(target).items() if "embed_tokens" in name]
    is_tied = target.output_head is target.embed_tokens
    total = bytes_in((target, state.cache)) - bytes_in(embeddings) + is_tied * bytes_in(target.embed_tokens)
    if head := getattr(decoder.drafter, "head", None):
        if head.drafter_name == "assistant":  # It has no cache, and reads only a few of its output rows.
            return total + DEPTH * bytes_in((head.pre_projection, head.layers, head.post_projection, head.centroids))
        (cache,) = (part for part in vars(state.drafter).values() if isinstance(part, KVCache))
        if head.trains_on == "blocks":
            markov = head.markov_head and head.markov_head.markov_w2
            return total + bytes_in((head.fc, head.layers, head.lm_head, cache)) + DEPTH * bytes_in(markov)
        if head.drafter_name == "mtp":
            return total + DEPTH * bytes_in((head.fc, head.layer, head.lm_head, cache))
        total += bytes_in(head.fc) + DEPTH * bytes_in((head.midlayer, head.lm_head, cache))
    return total
