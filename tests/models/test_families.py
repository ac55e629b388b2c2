"""Every family against transformers, on tiny random checkpoints that transformers wrote."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

import jspec
from jspec.cache.attention import causal_mask
from jspec.cli import main
from tests.support.decoding import engine_for
from tests.support.models import VOCAB, write_model
from tests.support.paths import SMOLLM2, SMOLLM2_COMMIT, edit_json

pytestmark = pytest.mark.usefixtures("one_batch_size")
tokenizer_of = transformers.AutoTokenizer.from_pretrained
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama 2": {"num_key_value_heads": 2},
    "tied and sharded": {"tie_word_embeddings": True, "shard_size": "20KB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "llama 3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
    "mistral": {"family": "mistral", "sliding_window": None},
    "qwen2": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **YARN}},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "gpt2": {"family": "gpt2"},
}


@jax.jit
def forward(model, tokens):
    cache, positions = model.init_cache(jspec.StateSpec(*tokens.shape)), np.arange(tokens.shape[1])[None]
    hidden, features, _ = model(tokens, positions, causal_mask(*tokens.shape), cache, (0, 1, 2, jspec.FINAL_TAP))
    return model.logits(hidden), features


def assert_same_outputs(folder, reference):
    tokens = np.random.default_rng(0).integers(0, VOCAB, (1, 60))
    with torch.no_grad():
        expected = reference(torch.tensor(tokens), output_hidden_states=True)
    logits, features = forward(jspec.load_target(folder, dtype="float32"), tokens)
    np.testing.assert_allclose(logits, expected.logits, atol=2e-4)
    np.testing.assert_allclose(features, torch.cat(expected.hidden_states, dim=-1), atol=5e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_taps(name, tmp_path):
    assert_same_outputs(tmp_path, write_model(tmp_path, **FAMILIES[name]))


@pytest.mark.parametrize("name", ["llama 3", "linear"])
def test_configs_in_the_layout_of_transformers_4(name, tmp_path):
    reference = write_model(tmp_path, **FAMILIES[name])
    scaling = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    theta = scaling.pop("rope_theta")
    if name == "linear":
        scaling["type"] = scaling.pop("rope_type")
    old = {"rope_parameters": ..., "dtype": ..., "head_dim": ..., "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", rope_theta=theta, rope_scaling=scaling, **old)
    assert_same_outputs(tmp_path, reference)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_tokens_equal_generate(penalty, tmp_path):
    reference, prompt = write_model(tmp_path), list(range(2, 21))
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=penalty)
    engine = engine_for(jspec.build_decoder(jspec.load_target(tmp_path, dtype="float32")))
    (sample,) = engine.generate([prompt], jspec.Settings(max_new_tokens=30, repetition_penalty=penalty))
    assert prompt + sample.token_ids == expected[0].tolist()


def real_model(name, revision, prompt, new_tokens):
    """The target, whose logits for `prompt` are checked, and transformers' greedy continuation."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    target, prompt = jspec.load_target(f"{name}@{revision}", dtype="float32"), torch.tensor([prompt])
    # Outside `jit`, all its layers share the compiled programs of one.
    logits = forward.__wrapped__(target, prompt.numpy())[0]
    with torch.no_grad():
        np.testing.assert_allclose(logits, reference(prompt).logits, atol=1e-3)
    return target, reference.generate(prompt, max_new_tokens=new_tokens, do_sample=False)[0].tolist()


@pytest.mark.slow
def test_smollm2_generates_transformers_text_out_of_the_box_and_speculates(capsys):
    text, tokenizer = "How do I make a cup of tea?", tokenizer_of(SMOLLM2, revision=SMOLLM2_COMMIT)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
    target, expected = real_model(SMOLLM2, SMOLLM2_COMMIT, prompt, 48)
    assert target.tokenizer.encode_chat(text) == prompt
    capsys.readouterr()
    assert main(["generate", text, "--max-new-tokens", "48", "--target", f"{SMOLLM2}@{SMOLLM2_COMMIT}"]) == 0
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(expected[len(prompt) :], skip_special_tokens=True) + "\n"
    assert "Warning" not in printed.err and float(printed.err.split()[-1]) > 1.5


@pytest.mark.slow
def test_gpt2_drafted_by_distilgpt2():
    text, draft = "The three largest rivers in Europe are", {"draft": "distilbert/distilgpt2"}
    prompt = tokenizer_of("openai-community/gpt2")(text)["input_ids"]
    target, expected = real_model("openai-community/gpt2", "main", prompt, 24)
    decoder = jspec.build_decoder(target, "model", depth=3, width=2, nodes=8, coupled=False, drafter_options=draft)
    (sample,) = engine_for(decoder, batch_size=1, max_length=64).generate([text], jspec.Settings(max_new_tokens=24))
    assert sample.prompt_ids + sample.token_ids == expected
    assert max(sample.rounds) > 1


def test_rope_scaling_equals_the_config_that_qwens_model_cards_give(tmp_path):
    write_model(tmp_path, "qwen3", max_position_embeddings=20)
    card = {"rope_type": "yarn", **YARN}
    asked = [jspec.load_target(tmp_path, rope_scaling=one) for one in (4, json.dumps(card))]
    for wrong, message in ((1, "above 1"), ("four", "above 1"), ('{"rope_type": "linear"}', "not 'linear'")):
        with pytest.raises(jspec.JspecError, match=message):
            jspec.load_target(tmp_path, rope_scaling=wrong)
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_scaling=card, max_position_embeddings=64)
    assert asked[0].identity() == asked[1].identity() == jspec.load_target(tmp_path).identity()
    with pytest.raises(jspec.JspecError, match="one unscaled RoPE"):
        jspec.load_target(tmp_path, rope_scaling=2)
