"""Every row of the script, the most valuable first. A row's names are what it measures, on what, and with what."""

import gc
import itertools
import platform
from dataclasses import dataclass
from functools import partial

import jax

from experiments.gpu import measurements as measure
from experiments.gpu import peers
from experiments.gpu.engine_rows import SCENARIOS, check_engine, time_engine
from experiments.gpu.measurements import SMALL, Method
from experiments.gpu.programs import GEMMA4_E2B, GLM47_FLASH, GPT_OSS_20B, QWEN3_30B_A3B, QWEN35_9B, SMOLLM3_3B
from experiments.gpu.script.main_job import MainJob
from experiments.gpu.script.results import KERNELS
from jspec.common.errors import require
from jspec.common.versions import version_of
from jspec.devices.kernels import card_generation
from jspec.drafters.growth import GROWTH_RULES
from jspec.evaluation.toy import TOY_FAMILIES
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.random_weights import LLAMA_8B, random_target
from jspec.verifiers import VERIFIERS
from pallas_kernels.back_ends import unmet_need
from pallas_kernels.checks.tuning import Workload
from pallas_kernels.common import HeadShape
from pallas_kernels.tree_attention import tree_attention


@dataclass(frozen=True)
class Sizes:
    name: str
    model: dict
    context: int
    tree: dict
    attention: list  # Of batch, context and nodes. The first two come before any whole model.
    new_tokens: int
    job_layers: int  # Of the main job's target, which is compiled several times over.
    job_batch: int
    trials: int  # Of tuning.
    families: dict  # Other targets to time, each with the head that drafts for it.


# Each batch meets each context, and each size of tree meets each of both.
_GRID = [(1, 4096, 32), (8, 16_384, 8), (64, 512, 64), (1, 512, 8), (8, 4096, 64), (64, 16_384, 32)]
_GRID += [(1, 16_384, 64), (8, 512, 32), (64, 4096, 8)]
_FAMILIES = {
    "Qwen3.5-9B": (QWEN35_9B, "mtp"),
    "gpt-oss-20b": (GPT_OSS_20B, "eagle3"),
    "Qwen3-30B-A3B": (QWEN3_30B_A3B, "eagle3"),
    "Gemma 4 E2B": (GEMMA4_E2B, "assistant"),
    "GLM-4.7-Flash": (GLM47_FLASH, "mtp"),
    "SmolLM3-3B": (SMOLLM3_3B, "eagle3"),
}
FULL = Sizes("Llama-3.1-8B", LLAMA_8B, 2048, {"depth": 7, "nodes": 32}, _GRID, 64, 4, 3, 2, _FAMILIES)
_TINY_FAMILIES = {"a tiny MiMo": (SMALL | {"model_type": "mimo"}, "mtp")}
REHEARSAL = Sizes("a tiny Llama", SMALL, 64, {"depth": 2, "nodes": 4}, [(2, 128, 8)], 4, 1, 1, 1, _TINY_FAMILIES)

_TOY_GPT2 = {"model_type": "gpt2", "vocab_size": 512, "n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 2048}
_TOY_GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
TOYS = {
    family: SMALL | {"model_type": family, "head_dim": 64, "num_hidden_layers": 3 if "layer_types" in own else 2} | own
    for family, own in (TOY_FAMILIES | {"qwen2": {}, "qwen3": {}}).items()
    if family != "llama"  # Every other row is a Llama's.
} | {"gpt2": _TOY_GPT2}
TOYS["glm_moe_dsa"] = TOYS["deepseek_v3"] | {"model_type": "glm_moe_dsa"}  # Sparse attention, while it is dense.
# Dense toys with the published sizes of head, the widest that the kernels take, and the head that drafts for each.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "first_k_dense_replace": 2}
WIDE_TOYS = {
    "Gemma 4": (TOYS["gemma4_text"] | {"head_dim": 256, "global_head_dim": 512}, "assistant"),
    "latent attention": (TOYS["deepseek_v3"] | _LATENT, "mtp"),
}

# Each differs in one way from the default, which is greedy, with "match" and a beam.
DRAFTERS = {name: Method(name) for name in (*ARCHITECTURES, "ngram", "eagle3+ngram") if name != "assistant"}
DRAFTERS |= {"a drafter's window": Method("eagle3", window=16)}
RULES = {name: {"growth": name} for name in GROWTH_RULES if name != "beam"} | {
    name: {"verifier": name} | ({"width": 1, "nodes": None} if verifier.chains_only else {})
    for name, verifier in VERIFIERS.items()
    if name != "match"
}

_GLM_HEADS = HeadShape(20, 1, 576, 512, 576)
_held = {}


def held(build):
    """What the rows in hand share. The last is dropped before the next is built, since two may not fit."""
    if build not in _held:
        _held.clear()
        gc.collect()
        _held[build] = build()
    return _held[build]


def machine(rehearse):
    require(rehearse or jax.default_backend() != "cpu", "JAX sees no GPU. To try the script anyway, add --rehearse.")
    versions = {name: version_of(name) for name in ("jax", "jspec", "flax", "transformers")}
    card = {"device": jax.devices()[0].device_kind, "rehearsal": rehearse}
    return card | versions | {"python": platform.python_version()}


def rows(sizes):
    """Pairs of names and a function. Whole models use the kernel "auto", which passes over one that is wrong."""
    kernels = [kernel for kernel in KERNELS if not unmet_need(kernel, 128, "bfloat16", card_generation())]
    target, job, shape = partial(random_target, sizes.model), partial(MainJob, sizes), f"{sizes.name}, {sizes.context}"

    def timing(what, *method, kernel="auto", build=target, shape=shape, function=measure.time_rounds, **options):
        return (what, shape, kernel), lambda: function(sizes, held(build), kernel, *method, **options)

    def check(what, method, dtype="bfloat16", kernel="auto", config=SMALL):
        return (f"check {what}", dtype, kernel), partial(measure.check_rounds, sizes, config, dtype, kernel, method)

    for kernel in kernels:
        for purpose in ("decoding", "training"):
            names = f"check kernels of {purpose}", "bfloat16", kernel
            yield names, partial(measure.check_kernels, sizes.model, kernel, purpose)
    for attention in sizes.attention[:2]:
        yield from _attention_rows(sizes, kernels, attention)
    yield timing("plain step", Method("none"))
    yield timing("round", Method("eagle3"))
    for stage in MainJob.STAGES if kernels else MainJob.STAGES[1:]:
        yield ("main job", stage, "auto"), lambda stage=stage: held(job).run(stage)

    for form in ("unrolled", "loops"):
        yield check(f"rounds, {form}", Method("model", control_flow=form))
    for name, scenario in SCENARIOS.items():
        yield (f"check {name}", "bfloat16", "auto"), partial(check_engine, sizes, "auto", Method("model"), scenario)
    yield timing("training step", "eagle3", function=measure.time_training)
    yield timing("round with loops", Method("eagle3", control_flow="loops"))
    yield timing("round with split products", Method("eagle3"), split_k=True)
    for kernel in kernels:  # The one that "auto" took is in the compile cache.
        yield timing("plain step", Method("none"), kernel=kernel)
        yield timing("round", Method("eagle3"), kernel=kernel)
    yield check("rounds", Method("model"), "float32")
    for family, config in TOYS.items():  # In float32, since rounding could send a token to another expert.
        yield check(f"rounds of {family}", Method("model"), "float32", config=config)
    for name, (config, arch) in WIDE_TOYS.items():
        for kernel, purpose in itertools.product(kernels, ("decoding", "training")):
            names = f"check kernels of {purpose}, {name}", "bfloat16", kernel
            yield names, partial(measure.check_kernels, config, kernel, purpose)
        yield check(f"rounds of {name} with {arch}", Method(arch), config=config)
    for name, method in DRAFTERS.items():
        yield check(f"rounds with {name}", method)
    yield check("rounds with a node budget", Method("model", node_budget=sizes.tree["nodes"]))
    sharing = partial(check_engine, sizes, "auto", Method("shared ngram"), SCENARIOS["samples"])
    yield ("check the shared n-gram store", "bfloat16", "auto"), sharing
    batch, eagle3 = partial(timing, function=time_engine), Method("eagle3")
    for name, share in (("sharing their prompt", True), ("sharing nothing", False)):
        yield batch(f"batch of samples, {name}", eagle3, sizes.context // 2, samples=8, share_prefixes=share)
    yield batch("batch of short prompts", eagle3, sizes.context // 32)
    budget = Method("eagle3", node_budget=16 * sizes.tree["nodes"] // 4)
    yield batch("batch of short prompts, with a node budget", budget, sizes.context // 32)
    for name in ("ngram", "shared ngram"):
        yield batch(f"batch of samples, with {name}", Method(name), sizes.context // 2, samples=8)
    for name, rule in RULES.items():
        if name not in VERIFIERS or VERIFIERS[name].lossless:
            yield check(f"rounds with {name}", Method("model", **rule))
    for attention in sizes.attention[2:]:
        yield from _attention_rows(sizes, kernels, attention)
    for attention in sizes.attention[:2]:
        workload, shape = partial(Workload.random, *attention, _GLM_HEADS, "bfloat16"), " x ".join(map(str, attention))
        for kernel in (*kernels, "xla"):
            yield ("latent attention", shape, kernel), partial(_time_attention, workload, _ours(kernel))
    for attention in sizes.attention[:3]:
        workload = _workload(sizes, attention)
        for kernel in (*kernels, "xla"):
            names = "gather", " x ".join(map(str, attention)), kernel
            yield names, lambda workload=workload, kernel=kernel: measure.time_gather(held(workload), kernel)
    for name, (config, arch) in sizes.families.items():
        other = {"build": partial(random_target, config), "shape": f"{name}, {sizes.context}"}
        yield timing("plain step", Method("none"), **other)
        yield timing("round", Method(arch), **other)
    for name, method in DRAFTERS.items():
        if name != "eagle3":
            yield timing(f"round with {name}", method)
    yield timing("training step of dspark", "dspark", function=measure.time_training)
    for name, coupled in (("coupled", True), ("not coupled", False)):
        yield timing(f"round with top-p, {name}", Method("eagle3", coupled=coupled), sampled=True)
    for name, rule in RULES.items():
        yield timing(f"round with {name}", Method("eagle3", **rule), sampled=name in VERIFIERS)


def _workload(sizes, attention):
    heads = HeadShape.plain(sizes.model["num_attention_heads"], sizes.model["num_key_value_heads"], 128)
    return partial(Workload.random, *attention, heads, "bfloat16")


def _ours(kernel):
    return partial(Workload.measure, attend=partial(tree_attention, kernel=kernel))


def _time_attention(workload, contender):
    return measure.time_attention(held(workload), contender)


def _attention_rows(sizes, kernels, attention):
    workload, shape = _workload(sizes, attention), " x ".join(map(str, attention))
    contenders = {kernel: _ours(kernel) for kernel in (*kernels, "xla")}
    contenders |= {"cudnn": partial(peers.cudnn, fold=False), "cudnn folded": partial(peers.cudnn, fold=True)}
    for name, contender in contenders.items():
        yield ("attention", shape, name), partial(_time_attention, workload, contender)
    yield ("attention", shape, "flex"), lambda: measure.time_flex(held(workload))
