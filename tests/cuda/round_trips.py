"""Compile every built-in drafter and verifier for an H100, and print each round's host round trips and graphs."""

import json
from functools import partial

import jax
import numpy as np
from flax import nnx

import jspec
from experiments.gpu.absent_card import SCHEDULE_ONLY, findings
from experiments.gpu.launches import read_schedule
from jspec.build import DRAFTERS
from jspec.data.sample import CorpusSample
from jspec.decode import GPU_OPTIONS
from jspec.heads.eagle import Eagle1, Eagle1Config
from jspec.heads.random_weights import LLAMA_8B, random_head, random_target
from jspec.models.weights import cast
from jspec.verifiers import VERIFIERS

SMALL = LLAMA_8B | {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CORPUS = jspec.Corpus([CorpusSample(np.arange(100), ((0, 100),), "")])
CASES = [
    ("model", "rejection", "unrolled"),
    ("eagle", "block", "unrolled"),
    ("eagle+ngram", "typical", "unrolled"),
    ("ngram", "relaxed", "unrolled"),
    ("eagle+ngram", "match", "loops"),
]
# The launch budget has the other heads' rounds, and "eagle+ngram" with "match" in the unrolled form.
IN_THE_BUDGET = {"none", "head", "assistant", "dflash", "dflash2", "dspark", "mtp"}
assert DRAFTERS.keys() - {case[0] for case in CASES} == IN_THE_BUDGET
assert {case[1] for case in CASES} == VERIFIERS.keys()


def arguments(name, verifier, form):
    target, sharing = random_target(SMALL), jspec.NgramConfig(shared_tokens=4096 if verifier == "match" else None)
    drafter = {
        "eagle+ngram": jspec.MergedDrafter(
            jspec.EagleDrafter(cast(random_head(target), "bfloat16")), jspec.NgramDrafter(sharing)
        ),
        "model": jspec.ModelDrafter(target, target),
        "eagle": jspec.EagleDrafter(cast(Eagle1(Eagle1Config(), target, None, nnx.Rngs(0)), "bfloat16")),
        "ngram": jspec.NgramDrafter(corpus=CORPUS),
    }[name]
    width = 1 if verifier == "block" else None
    decoder = jspec.build_decoder(target, drafter, verifier, depth=3, width=width, control_flow=form)
    decoder = decoder.replace(kernel="pallas")
    return decoder, jspec.start(decoder, [[2, 3]], jspec.Settings())


def outside_graphs(dump, _):
    return [thunk.kind for thunk in read_schedule(dump)[1] if not thunk.in_graph]


for case in CASES:
    shapes, step = jax.eval_shape(partial(arguments, *case)), jax.jit(jspec.step, donate_argnums=1)
    outside = findings(partial(outside_graphs), "sm_90a", step, shapes, **SCHEDULE_ONLY, **GPU_OPTIONS[case[2]])
    print(json.dumps({"case": case, "outside a graph": outside}), flush=True)
