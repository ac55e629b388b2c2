"""Scoring tokens, and saving a changed target, against transformers and the engine."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx

import jspec
from jspec.evaluation.metrics import acceptance_by_version
from jspec.heads import shipped
from jspec.models import saving
from jspec.models.saving import save_target
from jspec.models.weights import named_variables
from jspec.training import chunks
from jspec.training.scoring import SampleBatch, score_tokens
from tests.support.families import NAMES, family, logits_of
from tests.support.heads import shipping
from tests.support.marks import slow
from tests.support.models import TEMPLATE, VOCAB, checkpoint, deep_checkpoint, random_head, tiny_target
from tests.support.paths import edit_json

TOKENS = np.random.default_rng(0).integers(2, VOCAB, (2, 13))  # Longer than the toy families' windows.
PLAIN = {"tied": {"tie_word_embeddings": True, "mlp_bias": True}, "gpt2": {"family": "gpt2"}}


def folder_of(name):
    return checkpoint(num_hidden_layers=1, **PLAIN[name]) if name in PLAIN else family(name)[0]


def in_transformers(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "mimo":  # Its own class comes with its checkpoint.
        return transformers.Qwen2ForCausalLM.from_pretrained(folder)
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder)


def picked(logits, tokens=TOKENS):
    return torch.log_softmax(logits[:, :-1], -1).gather(-1, torch.tensor(tokens)[:, 1:, None])[..., 0]


def nudged(target, size=0.02):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: (np.asarray(x) + size * rng.normal(size=x.shape)).astype(x.dtype), target)


@pytest.mark.parametrize("name", [*PLAIN, *slow(*NAMES)])
def test_a_changed_target_is_saved_whole_and_scores_as_it_does_in_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 20_000)
    target = nudged(jspec.load_target(folder_of(name), dtype="float32"))
    save_target(target, tmp_path / "saved")
    again = jspec.load_target(tmp_path / "saved", dtype="float32")
    assert again.identity() == target.identity() | {"name": str(tmp_path / "saved")}
    before = safetensors.torch.load_file(folder_of(name) / "model.safetensors")
    assert (
        json.loads((tmp_path / "saved/model.safetensors.index.json").read_text())["weight_map"].keys() == before.keys()
    )
    expected = picked(torch.tensor(np.stack(logits_of(in_transformers(tmp_path / "saved"), TOKENS.tolist()))))
    np.testing.assert_allclose(score_tokens(target, TOKENS), np.pad(expected, ((0, 0), (1, 0))), atol=3e-4)


@pytest.mark.parametrize("name", ["tied", *slow("qwen3_5_moe_text")])
def test_gradients_are_transformers(name, tmp_path, monkeypatch):
    """Saved as if they were weights, they get transformers' names."""
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 10 * VOCAB)
    folder = folder_of(name) if name in PLAIN else family(name, layers=2)[0]
    target, reference, where = jspec.load_target(folder, dtype="float32"), in_transformers(folder), TOKENS % 3 > 0
    save_target(jax.jit(jax.grad(lambda one: score_tokens(one, TOKENS, where).sum()))(target), tmp_path)
    picked(reference(torch.tensor(TOKENS), use_cache=False).logits)[torch.tensor(where[:, 1:])].sum().backward()
    for ours, theirs in zip(in_transformers(tmp_path).parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.grad, atol=2e-3, rtol=1e-3)


def test_the_logits_of_a_batch_are_never_held():
    target, tokens = tiny_target(num_hidden_layers=1, vocab_size=2**16), jax.ShapeDtypeStruct((256, 32), np.int32)
    compiled = jax.jit(jax.grad(lambda *inputs: score_tokens(*inputs).sum())).lower(target, tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 32 * 2**16 * 4 / 3


def test_scores_equal_the_engines_under_the_version_that_drew_each_token():
    old = tiny_target(num_hidden_layers=1)
    new, decoder = nudged(old, 0.1), jspec.build_decoder(old, "ngram", nodes=4, coupled=False)
    engine = jspec.Engine(decoder, jspec.EngineConfig(batch_size=4, prefill_chunk=8, smaller_batches=()))
    settings = jspec.Settings(0.7, 9, 0.9, 1.3, max_new_tokens=40, end_tokens=(), logprobs=True)
    requests = [engine.submit([2, 3, 4], settings, id=0, sample_index=index) for index in range(3)]
    while not all(request.rounds for request in requests):
        engine.step()
    engine.update_weights(target=new, version=7)
    while engine.busy:
        engine.step()
    samples = [request.sample() for request in [*requests, engine.submit([], settings)]]
    batch = SampleBatch.of(samples, 48)
    assert batch.is_reply.sum(axis=1).tolist() == [40, 40, 40, 0] and list(acceptance_by_version(samples)) == [0, 7]
    for recorded, under in ((batch.logprobs, None), (batch.sampled_logprobs, settings)):
        before, after = (score_tokens(one, batch.tokens, batch.is_reply, under) for one in (old, new))
        np.testing.assert_allclose(np.where(batch.versions == 7, after, before), recorded, atol=1e-4)
    gradients = jax.jit(jax.grad(lambda one: score_tokens(one, batch.tokens, batch.versions == 7, settings).sum()))(new)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in map(np.asarray, jax.tree.leaves(gradients)))


def test_what_cannot_be_scored_is_refused():
    target, sample = tiny_target(num_hidden_layers=1), jspec.Sample(0, 0, None, [2, 3], [4], None, "length", [])
    for message, call in {
        "shape": lambda: score_tokens(target, TOKENS[0]),
        "limit is 64": lambda: score_tokens(target, np.ones((1, 65), int)),
        "where has": lambda: score_tokens(target, TOKENS, TOKENS[:1]),
        "temperature 0": lambda: score_tokens(target, TOKENS, settings=jspec.Settings()),
        "3 tokens": lambda: SampleBatch.of([sample], 2),
    }.items():
        with pytest.raises(jspec.JspecError, match=message):
            call()
    edited = SampleBatch.of([replace(sample, versions=[0, 0])])
    assert edited.logprobs is None and edited.versions is None and edited.tokens.tolist() == [[2, 3, 4]]


def test_a_small_update_of_bfloat16_weights_is_kept_with_the_template_and_untied_rows(tmp_path):
    source = shutil.copytree(folder_of("tied"), tmp_path / "source")
    in_transformers(source).bfloat16().save_pretrained(source)
    (tmp_path / "mine.jinja").write_text("a" + TEMPLATE)
    target = jspec.load_target(source, dtype="float32", chat_template=str(tmp_path / "mine.jinja"))
    for variable in named_variables(target).values():
        variable[...] = variable[...] * (1 + 1e-6)
    target.lm_head = nnx.data(jspec.Embedding(nnx.Param(2 * target.embed_tokens.weight[...])))
    save_target(target, tmp_path / "saved")
    assert jspec.load_target(tmp_path / "saved", dtype="float32").weights_digest() == target.weights_digest()
    theirs = in_transformers(tmp_path / "saved")
    np.testing.assert_array_equal(theirs.lm_head.weight.detach(), target.lm_head.weight[...])
    np.testing.assert_array_equal(theirs.model.embed_tokens.weight.detach(), target.embed_tokens.weight[...])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == "a" + TEMPLATE


def test_a_quantised_target_is_saved_widened(tmp_path):
    source, key = shutil.copytree(folder_of("tied"), tmp_path / "source"), "model.layers.0.mlp.up_proj.weight"
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale": torch.tensor(0.5)}
    safetensors.torch.save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8"})
    save_target(jspec.load_target(source, dtype="bfloat16"), tmp_path / "saved")
    found = in_transformers(tmp_path / "saved").state_dict()[key]
    assert found.dtype == torch.bfloat16 and torch.equal(found.float(), tensors[key].float() / 2)


def test_a_save_replaces_only_an_earlier_one_and_only_whole(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    first, out = jspec.load_target(folder_of("tied"), layers=False), tmp_path / "out"
    save_target(first, out)
    second = nudged(jspec.load_target(out))
    with monkeypatch.context() as patch, pytest.raises(jspec.JspecError, match="No space left"):
        patch.setattr(saving, "write_tensors", full_disk)
        save_target(second, out)
    assert jspec.load_target(out).weights_digest() == first.weights_digest() and [*tmp_path.iterdir()] == [out]
    save_target(second, out)  # Over the files that it came from.
    assert jspec.load_target(out).weights_digest() == second.weights_digest() and [*tmp_path.iterdir()] == [out]
    (out / "notes.txt").write_text("mine")
    for folder in (out, folder_of("tied")):
        with pytest.raises(jspec.JspecError, match="which save_target did not write"):
            save_target(second, folder)
    second.layers[0].adapter = jspec.Linear(2, 2, nnx.Rngs(0))
    with pytest.raises(jspec.JspecError, match=r"layers\.0\.adapter\.weight\. Merge"):
        save_target(second, tmp_path / "other")


def test_heads_load_for_a_fine_tuned_copy_and_the_shipped_one_for_no_other_model(tmp_path, monkeypatch):
    original = jspec.load_target(deep_checkpoint())
    folder = shutil.copytree(shipping("some/name"), tmp_path / "heads")
    notes = json.loads((folder / "head@1/config.json").read_text())["jspec"]
    notes["target"]["embedding_signs"] = shipped.embedding_signs(original)
    edit_json(folder / "head@1/config.json", jspec=notes)
    assert all("embedding_signs" in path.read_text() for path in shipped.FOLDER.glob("*/config.json"))
    monkeypatch.setattr(shipped, "FOLDER", folder)
    save_target(nudged(original), tmp_path / "tuned")
    tuned = jspec.load_target(tmp_path / "tuned", layers=False)

    compact = jspec.build_decoder(tuned, "head").drafter.head
    np.testing.assert_array_equal(compact.lm_head.weight[...], compact.rows_of(tuned))
    np.testing.assert_array_equal(compact.embed_tokens.weight[...], tuned.embed_tokens.weight[...])
    jspec.save_head(head := random_head(original), tmp_path / "whole")
    np.testing.assert_array_equal(
        jspec.load_head(tmp_path / "whole", tuned).lm_head.weight[...], head.rows_of(original)
    )
    with pytest.raises(jspec.JspecError, match="No head shipped ships"):
        jspec.load_head("shipped", jspec.load_target(checkpoint(seed=1), layers=False))
    with pytest.raises(jspec.JspecError, match="Use the target it was trained for"):
        jspec.load_head(tmp_path / "whole", jspec.load_target(checkpoint(vocab_size=VOCAB + 1), layers=False))
