"""Experts, windows, sinks and recurrent layers against transformers: in chunks, over trees and in packed rows."""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jspec
from jspec.cache.keys_values import experts_used
from jspec.evaluation.toy import TOY_FAMILIES, toy_model
from jspec.models.checkpoint import shapes_of
from jspec.models.delta_net import DeltaInputs, over_tree
from jspec.models.family_table import family_of
from jspec.models.weights import cast, named_variables, stored_shapes, weights_digest, write_tensors
from jspec.training.features import compute_features
from jspec.training.packing import pack
from pallas_kernels.common import PAGE
from tests.support.decoding import ENDLESS, engine_for
from tests.support.examples import examples_of
from tests.support.families import NAMES, assert_greedy, family, logits_of, target_of
from tests.support.models import VOCAB, make_drafter, random_prompts
from tests.support.paths import ROOT

NODES, QUICK = 12, ("qwen3_5_moe_text", "gpt_oss")
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


@jax.jit
def one_round(target, cache, tree, last, count):
    """The logits of every node, and the cache after the first `count` nodes on the path to `last`."""
    hidden, _, cache = target(tree.tokens, cache.length[:, None] + tree.depths(), tree.ancestors(), cache)
    return target.logits(hidden), cache.gather(tree.path_to(last, NODES)).advance(count)


@pytest.mark.parametrize("name", EVERY)
def test_every_node_equals_a_fresh_pass_over_its_path(name):
    """Chains stand for a prompt's chunks. What a round keeps is checked by all the rounds after it."""
    target, reference, rng = target_of(name), family(name)[1], np.random.default_rng(0)
    cache, texts = target.init_cache(jspec.StateSpec(2, 256, longest_pass=NODES)), [[], []]
    for turn in range(14):
        is_chain = turn % 2 == 0
        parents = [[-1, *(node - 1 if is_chain else rng.integers(node) for node in range(1, NODES))] for _ in texts]
        tokens, ones = rng.integers(VOCAB, size=(2, NODES)), np.ones((2, NODES))
        tree = jspec.Tree(tokens, np.array(parents), ones > 0, ones)
        paths = [[[int(tokens[row, 0])]] for row in range(2)]
        for row, node in np.ndindex(2, NODES - 1):
            paths[row].append([*paths[row][parents[row][node + 1]], int(tokens[row, node + 1])])
        last = np.full(2, NODES - 1) if is_chain else rng.integers(NODES, size=2)
        count = np.array([len(paths[0][last[0]]), rng.integers(len(paths[1][last[1]]) + 1) * (turn != 3)])
        logits, cache = one_round(target, cache, tree, last, count)
        if turn % 4 in (0, 1):
            fresh = logits_of(reference, [text + path for text, own in zip(texts, paths, strict=True) for path in own])
            np.testing.assert_allclose(logits.reshape(-1, VOCAB), [one[-1] for one in fresh], atol=5e-4)
        texts = [text + paths[row][last[row]][: count[row]] for row, text in enumerate(texts)]
    if any(cache.windows):
        assert cache.layers[np.argmax(cache.windows)].pages.shape[1] * PAGE == 64 < len(texts[0])

    samples = [
        jspec.CorpusSample(np.array(text, np.int32), (), "") for text in (texts[0][:70], texts[0][:30], texts[1][:9])
    ]
    found = target.logits(compute_features(target, pack(samples, 112), ()))[0, :109]
    expected = logits_of(reference, [sample.token_ids.tolist() for sample in samples])
    np.testing.assert_allclose(found, np.concatenate(expected), atol=5e-4)


def test_a_long_chain_of_one_key_does_not_overflow():
    """Every token overwrites what the one before it wrote, so each reads back its own value."""
    keys, values = np.full((1, 150, 1, 4), 0.5, np.float32), np.random.default_rng(0).normal(size=(1, 150, 1, 3))
    inputs = DeltaInputs(keys, keys, values, np.zeros((1, 150, 1)), np.ones((1, 150, 1)))
    np.testing.assert_allclose(
        over_tree(jnp.ones((1, 1, 4, 3)), inputs, jspec.causal_mask(1, 150))[0], values, atol=1e-4
    )


def test_distinct_experts_are_those_that_transformers_routes_to():
    target, tokens = target_of("gpt_oss"), np.array([[3, 9, 4] + [7] * 9, [7] * 12])
    cache = target.init_cache(jspec.StateSpec(2, 256, longest_pass=NODES))
    tree = jspec.Tree(tokens, np.tile(np.arange(NODES) - 1, (2, 1)), tokens > 0, np.ones(tokens.shape))
    found = experts_used(one_round(target, cache, tree, np.zeros(2, int), np.zeros(2, int))[1])
    with torch.no_grad():
        routed = torch.stack(family("gpt_oss")[1](torch.tensor(tokens), output_router_logits=True).router_logits)
    chosen = routed.topk(2).indices.reshape(3, 2, -1)
    np.testing.assert_allclose(found, [np.mean([len(one.unique()) for one in chosen[:, row]]) for row in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "drafter", "options"),
    [
        ("qwen3_5_moe_text", "itself", {}),
        ("gpt_oss", "itself", {"kernel": "pallas", "control_flow": "unrolled"}),
        ("gemma3_text", "eagle+ngram", {}),
        ("qwen3_moe", "dspark", {}),
    ],
)
def test_reused_slots_and_new_weights_keep_nothing_of_the_old(name, drafter, options):
    """A model that drafts for itself is right as long as its own cache is, so its first level always holds."""
    target = target_of(name, layers=2)
    method = jspec.ModelDrafter(target, target) if drafter == "itself" else make_drafter(drafter, target)
    decoder = jspec.build_decoder(target, method, depth=3, width=2, nodes=11, coupled=False, **options)
    # Shrinking a batch treats all caches alike, so only the one with the most parts compiles a second size.
    sizes = {"batch_size": 2, "smaller_batches": (1,) if name == "qwen3_5_moe_text" else (), "max_length": 64}
    engine = engine_for(decoder.replace(target=jax.tree.map(lambda x: x * 0.5, target)), **sizes)
    engine.generate(random_prompts(2, seed=1), ENDLESS)
    engine.update_weights(target=target)
    samples = engine.generate(random_prompts(5), ENDLESS)
    assert_greedy(family(name, layers=2)[1], samples)
    for sample in samples:
        assert drafter != "itself" or min(sample.rounds[:-1]) >= 3
        assert name == "gemma3_text" or (len(sample.experts) == len(sample.rounds) and 2 <= min(sample.experts) <= 6)


def test_a_windows_cache_does_not_grow_with_the_context():
    decoder = jspec.build_decoder(toy_model(family="mistral", max_positions=10**6))
    states = [jax.eval_shape(lambda n=n: jspec.start(decoder, [[1]], ENDLESS, n)) for n in (2000, 10**6)]
    assert [state.cache.layers[0].pages.shape[1] * PAGE for state in states] == [576, 576]
    with pytest.raises(jspec.JspecError, match="Lower prefill_chunk"):
        jax.eval_shape(lambda state: jspec.prefill(decoder, state, 1024), states[0])


@pytest.mark.slow
def test_a_mesh_holds_each_expert_once_and_gives_the_same_text():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    folder, reference = family("qwen3_5_moe_text", layers=2)
    target = jspec.load_target(folder, dtype="float32", mesh=mesh)
    assert target.layers[0].mlp.experts.down_proj[...].addressable_shards[0].data.shape == (3, 32, 16)
    decoder = jspec.build_decoder(target, "mtp", depth=2, width=2, coupled=False)
    engine = engine_for(decoder, batch_size=2, max_length=64)
    assert engine.decoder.drafter.head.layer.mlp.experts.down_proj[...].addressable_shards[0].data.shape[0] == 3
    assert_greedy(reference, engine.generate(random_prompts(3), ENDLESS))


@pytest.mark.slow
def test_the_audit_passes_on_recurrent_layers(optimised_audit, monkeypatch):
    monkeypatch.setitem(TOY_FAMILIES["qwen3_5_text"], "layer_types", ["linear_attention", "full_attention"])
    monkeypatch.setattr("jspec.evaluation.audit.toy_model", partial(toy_model, layers=2))
    report = jspec.audit("ngram", family="qwen3_5_text")
    assert report.passed and "same text" in repr(report), report


def test_bfloat16_keeps_what_is_too_fine_for_it_and_hashes_alike_from_the_files():
    folder = family("glm4_moe")[0]
    target = jspec.load_target(folder, dtype="bfloat16")
    for model in (target, cast(target_of("glm4_moe"), "bfloat16")):
        assert model.layers[1].mlp.gate.e_score_correction_bias.dtype == np.float32
    assert jspec.load_target(folder, dtype="bfloat16", layers=False).identity()["weights"] == weights_digest(target)


def test_a_recurrent_layer_has_no_view_and_needs_its_own_cache():
    target, spec = toy_model(family="qwen3_5_text"), jspec.StateSpec(1, 8)
    with pytest.raises(jspec.JspecError, match="Layer 0 is recurrent"):
        target.init_cache(spec).view(0)
    tokens, cache = np.zeros((1, 1), int), jspec.KVCache.empty(spec, 3, 1, 16, "float32")
    with pytest.raises(jspec.JspecError, match="make its cache with"):
        jax.eval_shape(lambda: target(tokens, tokens, jspec.causal_mask(1, 1), cache))


def test_a_family_from_outside_loads_from_a_folder(tmp_path, monkeypatch):
    """With the mixer and the family of docs/layers.md."""
    mixer, _, family_and_use = (code for _, code in examples_of(ROOT / "docs/layers.md"))
    source = tmp_path / "hybrid.py"
    source.write_text(mixer + family_and_use.partition("model = Hybrid")[0])
    monkeypatch.setitem(jspec.FAMILIES, "hybrid", f"{source}:Hybrid")
    config = sys.modules[family_of("hybrid").__module__].config
    shapes, rng = stored_shapes(named_variables(shapes_of(config, "float32"))), np.random.default_rng(0)
    tensors = {f"model.{name}": rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    write_tensors(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    target = jspec.load_target(tmp_path)
    np.testing.assert_array_equal(
        target.layers[0].mean.in_proj.weight[...], tensors["model.layers.0.mean.in_proj.weight"]
    )
    architecture = target.architecture()
    assert architecture["layer_plans"]["plan 0"]["recurrent"] == {"size": 8} and architecture["own_parts"]["code"]
