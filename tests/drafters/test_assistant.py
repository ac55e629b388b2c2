"""Gemma 4's assistants, against transformers and against the rounds that were recorded from it."""

import functools
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from flax import nnx

import jspec
from jspec import decode
from jspec.evaluation.toy import TOY_FAMILIES, toy_model
from jspec.heads.assistant import Assistant, AssistantConfig
from jspec.models.weights import cast
from jspec.storage.files import read_json, write_json
from jspec.training.features import compute_features
from jspec.training.packing import pack
from jspec.training.unroll import unroll_over_target
from tests.support.decoding import ENDLESS, engine_for, outputs_and_rounds, prefilled, row_paths
from tests.support.families import assert_greedy, target_of
from tests.support.models import VOCAB, random_prompts, randomise_vectors, tiny_target, write_model, write_tokenizer
from tests.support.paths import ORACLES, edit_json, needs_oracles, read_rows
from tests.support.training import random_samples

pytestmark = pytest.mark.usefixtures("one_batch_size")
SHARED = {"vocab_size": VOCAB, "max_position_embeddings": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
SHARED |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "num_attention_heads": 4}
SHARED |= {"head_dim": 8, "global_head_dim": 16, "num_key_value_heads": 2}
SHARED |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
TREE = {"depth": 3, "width": 2, "nodes": 7, "coupled": False}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The folders of a target and its assistant, as transformers saved them."""
    folder = tmp_path_factory.mktemp("gemma4")
    write_model(folder / "target", "gemma4_text", **SHARED)
    write_tokenizer(folder / "target")
    text = SHARED | {"model_type": "gemma4_text", "hidden_size": 16, "intermediate_size": 16}
    clusters = {"use_ordered_embeddings": True, "num_centroids": 6, "centroid_intermediate_top_k": 4}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=32, **clusters)
    assistant = transformers.Gemma4AssistantForCausalLM(config)
    for parameter in assistant.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    ordering = assistant.masked_embedding.token_ordering
    assistant.masked_embedding.token_ordering = ordering.float()
    randomise_vectors(assistant).masked_embedding.token_ordering = torch.randperm(VOCAB)
    assistant.save_pretrained(folder / "assistant")
    return folder / "target", folder / "assistant"


@pytest.fixture
def copied(files, tmp_path):
    return shutil.copytree(files[1], tmp_path / "assistant")


@functools.cache
def loaded(target, assistant):
    model = jspec.load_target(target, dtype="float32")
    return model, jspec.load_head(assistant, model)


@functools.cache
def references(target, assistant):
    classes = transformers.Gemma4ForCausalLM, transformers.Gemma4AssistantForCausalLM
    return [cls.from_pretrained(folder).eval() for cls, folder in zip(classes, (target, assistant), strict=True)]


@torch.no_grad()
def logits_along(files, text, path, window=64):
    """transformers' draft logits after each token of `path`, which begins with the root that follows `text`."""
    target, assistant = references(*files)
    out = target.model(torch.tensor([text]), return_shared_kv_states=True, use_cache=False)
    state, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states)
    for kind, seen in (("sliding_attention", min(window, 6)), ("full_attention", window)):
        shared[kind] = tuple(one[:, :, -seen:] for one in shared[kind])
    for token in path:
        inputs = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], dim=-1)
        step = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared)
        state, logits = step.last_hidden_state, step.logits[0, 0].numpy()
        yield np.where(logits == logits.min(), -np.inf, logits)  # It gives the other clusters a finite floor.


@needs_oracles
def test_logits_and_rounds_equal_the_oracle():
    target, head = loaded(ORACLES / "gemma4/target", ORACLES / "gemma4/assistant")
    rows, settings = read_rows(ORACLES / "gemma4/assistant.jsonl"), jspec.Settings(max_new_tokens=40)
    decoder = jspec.build_decoder(target, head.drafter(), depth=4, width=1, coupled=False)
    state = jspec.prefill(decoder, jspec.start(decoder, [row["prompt_ids"] for row in rows], settings))

    @jax.jit
    def logits_of(head, state, tokens):
        hidden, found = head.fuse(state.drafter.hidden[:, None]), []
        for token in tokens.T[:-1, :, None]:
            hidden = head(
                token, hidden, state.cache.length[:, None] - 1, lambda at, q, *_: state.cache.view(at).attend(q)
            )
            found.append(head.clustered_logits(hidden[:, 0]))
        return found

    step, counts = jax.jit(jspec.step), []
    while state.sequences.active.any():
        if all(len(counts) < len(row["first_trees"]) for row in rows):
            trees = [row["first_trees"][len(counts)] for row in rows]
            expected = np.array([tree["logits"] for tree in trees], float)
            for level, (logits, ids) in enumerate(logits_of(head, state, np.array([tree["tokens"] for tree in trees]))):
                np.testing.assert_allclose(logits, np.take_along_axis(expected[:, level], np.array(ids), 1), atol=2e-4)
        state, info = step(decoder, state)
        assert counts or info.tree.tokens.tolist() == [tree["tokens"] for tree in trees]
        counts.append(np.asarray(info.emitted.count))
    assert state.sequences.outputs() == [row["token_ids"] for row in rows]
    assert [own[own > 0].tolist() for own in np.transpose(counts)] == [row["rounds"] for row in rows]


@pytest.mark.parametrize(("verifier", "window"), [("match", None), ("rejection", 4)])
def test_each_node_of_a_tree_has_transformers_score(files, verifier, window):
    """Under "rejection" the clusters' logits are spread over the whole vocabulary."""
    target, head = loaded(*files)
    drafter, prompts = (head.within(window) if window else head).drafter(), random_prompts(3)
    state = prefilled(jspec.build_decoder(target, head.drafter(), **TREE), prompts)
    tree, _ = jax.jit(decode.propose)(jspec.build_decoder(target, drafter, verifier, **TREE), state)
    for row, prompt in enumerate(prompts):
        scores = []
        for path in row_paths(tree, row):
            steps = zip(logits_along(files, prompt, path, window or 64), path[1:], strict=False)
            scores.append(sum(jax.nn.log_softmax(logits)[token] for logits, token in steps))
        np.testing.assert_allclose(np.sort(tree.scores[row]), sorted(scores), atol=2e-4)


@pytest.mark.slow
def test_replay_gives_the_live_rounds_from_a_checkpoint_and_is_diagnosed(files, tmp_path):
    """Merged with n-grams, and sampled. The second replay reads the recording, and loads no whole target."""
    prompts, settings = random_prompts(3), jspec.Settings(max_new_tokens=16, temperature=0.8, end_tokens=())
    config = jspec.EngineConfig(batch_size=3, max_length=40, prefill_chunk=8)

    def run(target, **options):
        decoder = jspec.build_decoder(target, "head+ngram", drafter_options={"draft": str(files[1])}, **TREE)
        return jspec.evaluate(decoder, prompts, settings, config, **options)

    live = run(loaded(*files)[0])
    run(jspec.load_target(files[0], dtype="float32", layers=False), replay=True, recordings=tmp_path)
    checkpoint = jspec.load_target(files[0], dtype="float32", layers=False)
    replayed = run(checkpoint, replay=True, recordings=tmp_path)
    assert [(one.token_ids, one.rounds) for one in replayed.samples] == [
        (one.token_ids, one.rounds) for one in live.samples
    ]
    assert max(live.samples[0].rounds) > 1 and checkpoint._model is None
    assert all(row["ranks"] for row in replayed.details)


def test_training_sees_what_drafting_sees(files):
    """In the second sample of a packed row, and past the window."""
    (target, head), samples = loaded(*files), random_samples(2, longest=20)
    head, rows = jax.tree.map(lambda x: x, head), pack(samples, 40)
    head.take_weights_from(target)
    features, start, text = (
        compute_features(target, rows, head.taps)[..., :-32],
        len(samples[0].token_ids),
        samples[1].token_ids.tolist(),
    )
    anchors = [0, len(text) - 3]
    outputs = jax.jit(unroll_over_target, static_argnums=(3, 5))(
        head, rows, features, 2, np.array([anchors]) + start, "xla"
    )
    for place, anchor in enumerate(anchors):
        expected = np.array(list(logits_along(files, text[: anchor + 1], text[anchor + 1 : anchor + 3])))
        found = head.logits(outputs[:, 0, place])
        np.testing.assert_allclose(np.where(expected > -np.inf, found, -np.inf), expected, atol=2e-4)
        assert np.isfinite(found).all()


@pytest.mark.slow
def test_it_is_fine_tuned_saved_and_loaded_by_transformers_again(files, tmp_path):
    (target, first), corpus = loaded(*files), jspec.Corpus(random_samples(24, longest=30))
    options = {"steps": 12, "batch_tokens": 128, "unroll": 2, "learning_rate": 1e-2, "features": "compute"}
    config = jspec.TrainConfig(init=str(files[1]), validation_samples=2, **options)
    jspec.train(target, corpus, config, out=tmp_path / "run")
    head, log = jspec.load_head(tmp_path / "run", target), read_rows(tmp_path / "run/metrics.jsonl")
    losses = [row["loss"] for row in log if "loss" in row]
    assert losses[-1] < losses[0] and not np.allclose(head.centroids.weight[...], first.centroids.weight[...])
    jspec.export_for(head, target, "vllm", tmp_path / "out")
    assert not jspec.check_head(tmp_path / "out", str(files[0]), "sglang").problems
    decoder, prompts = jspec.build_decoder(target, head.drafter(), **TREE), random_prompts(3)
    tree, _ = jax.jit(decode.propose)(decoder, prefilled(decoder, prompts))
    (logits,) = logits_along((files[0], tmp_path / "out"), prompts[0], tree.tokens[0, :1].tolist())
    np.testing.assert_allclose(tree.scores[0, 1], jax.nn.log_softmax(logits).max(), atol=2e-4)


def test_an_export_has_the_tensors_that_were_read(files, tmp_path):
    target, head = loaded(*files)
    jspec.export_head(head, target, "assistant", tmp_path)
    found, expected = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (tmp_path, files[1]))
    assert {name: one.dtype for name, one in found.items()} == {name: one.dtype for name, one in expected.items()}
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    assert jspec.load_head(tmp_path, target).config == head.config


def test_bfloat16_keeps_token_ids_that_it_cannot_count():
    target = toy_model(vocab_size=1000, family="gemma4_text")
    head = Assistant(AssistantConfig(8, 8, layer_types=("full_attention",), clusters=40), target, nnx.Rngs(0))
    cast(head, "bfloat16").check_fits(target)


def test_suppressed_tokens_are_never_drafted_and_whole_logits_need_no_clusters(files, copied):
    write_json(copied / "generation_config.json", {"suppress_tokens": list(range(3, VOCAB))})
    edit_json(copied / "config.json", use_ordered_embeddings=False)
    tensors = safetensors.numpy.load_file(copied / "model.safetensors")
    kept = {name: one for name, one in tensors.items() if "masked" not in name}
    safetensors.numpy.save_file(kept, copied / "model.safetensors")
    target, head = loaded(files[0], copied)
    decoder = jspec.build_decoder(target, head.drafter(), **TREE)
    state = prefilled(jspec.build_decoder(target, loaded(*files)[1].drafter(), **TREE), random_prompts(3))
    tree, _ = jax.jit(decode.propose)(decoder, state)
    assert tree.valid.all() and tree.tokens[:, 1:].max() < 3


@pytest.mark.slow
def test_a_mesh_gives_the_same_rounds(files):
    target = jspec.load_target(files[0], dtype="float32", mesh=jax.make_mesh((2, 2), ("data", "model")))
    decoder = jspec.build_decoder(target, "head", drafter_options={"draft": str(files[1])}, **TREE)
    samples = engine_for(decoder, batch_size=2, max_length=64).generate(random_prompts(3), ENDLESS)
    assert_greedy(references(*files)[0], samples)
    target, head = loaded(*files)
    expected = outputs_and_rounds(jspec.build_decoder(target, head.drafter(), **TREE), random_prompts(3))[1]
    assert [sample.rounds for sample in samples] == expected


@pytest.mark.slow
def test_the_audit_passes(optimised_audit, monkeypatch):
    monkeypatch.setitem(
        TOY_FAMILIES,
        "gemma4_text",
        {
            key: SHARED[key]
            for key in ("layer_types", "sliding_window", "global_head_dim", "hidden_size_per_layer_input")
        },
    )
    monkeypatch.setattr("jspec.evaluation.audit.toy_model", functools.partial(toy_model, layers=2))
    report = jspec.audit("assistant", family="gemma4_text")
    assert report.passed and "same text" in repr(report), report


@pytest.mark.parametrize(
    ("top", "text", "message"),
    [
        ({"backbone_hidden_size": 64}, {}, "for a Gemma 4 with hidden size 64, but .* has 32"),
        ({}, {"sliding_window": 9}, "sliding_attention window 9"),
        ({}, {"per_layer_config": {"1": {"head_dim": 32}}}, "full_attention head size 32"),
        ({}, {"final_logit_softcapping": 30.0}, "variant that jspec does not have.*final_logit_softcapping"),
        ({}, {"enable_moe_block": True}, "variant that jspec does not have.*enable_moe_block"),
        ({"steps_ahead": 2}, {}, "variant that jspec does not have.*steps_ahead"),
        ({"num_centroids": 5}, {}, "5 clusters must divide"),
    ],
)
def test_another_targets_assistant_or_a_variant_is_refused(top, text, message, files, copied, compilations):
    edit_json(copied / "config.json", text_config=read_json(copied / "config.json")["text_config"] | text, **top)
    target = loaded(*files)[0]
    compilations.clear()
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_head(copied, target)
    assert not compilations


def test_it_is_no_target_and_drafts_for_no_other(files):
    with pytest.raises(jspec.JspecError, match="is a draft head"):
        jspec.load_target(files[1])
    with pytest.raises(jspec.JspecError, match="reads the cache of a Gemma 4"):
        jspec.load_head(files[1], tiny_target())
    with pytest.raises(jspec.JspecError, match="reads other layers"):
        jspec.build_decoder(target_of("gemma4_text"), loaded(*files)[1].drafter())
