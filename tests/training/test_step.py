"""What one step computes, and where."""

import re

import numpy as np
import optax
import pytest

import jspec
from experiments.training_parallel import gradient_errors, lowered_step, share_of_each_device
from jspec.heads.random_weights import LLAMA_8B
from jspec.models.delta_net import DeltaInputs, over_packed_rows
from jspec.training import chunks
from tests.support.marks import slow

TINY = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 1024, "hidden_size": 32, "intermediate_size": 32}
SIZES = {"shape": TINY | {"num_attention_heads": 2, "num_key_value_heads": 1}, "rows": 4, "length": 64, "unroll": 2}


@pytest.mark.parametrize("arch", ["eagle3", *slow("mtp", "dspark")])
def test_each_device_does_its_share_of_the_arithmetic(arch, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 1 << 13)  # So that each device has a loop over chunks.
    assert 0.99 < share_of_each_device(arch, optax.sgd(1.0), 4, **SIZES) <= 1.15


def test_the_gradient_over_1024_chunks_in_bfloat16_is_float32s():
    assert max(gradient_errors(1024).values()) < 0.005


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_float32_product_may_be_rounded_to_tf32(dtype):
    text = lowered_step("dspark", jspec.TrainConfig(optimizer="muon").build_optimizer(), 1, dtype=dtype, **SIZES)
    products = re.findall(r"stablehlo.dot_general.*: \(tensor<\S*f32>.*", text.as_text())
    assert len(products) > 3 and not [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]


@pytest.mark.parametrize(
    ("items", "logits_each", "rows_each"),
    [(2048, 7 * 32_000, 1), (2048, 3 * 248_320, 1), (639, 3 * 248_320, 1), (512, 15 * 151_936, 15)],
)
def test_on_a_gpu_a_chunk_is_bound_by_arithmetic_and_no_larger_than_it_must_be(
    items, logits_each, rows_each, monkeypatch
):
    monkeypatch.setattr(chunks, "on_cpu", lambda: False)
    rows = rows_each * np.ceil(items / chunks.chunk_count(items, logits_each, rows_each))
    assert 989e12 / 3.35e12 < rows < 640  # An H100's operations and bytes per second.


def test_the_delta_rule_over_packed_rows_is_the_recurrence_token_by_token():
    rng = np.random.default_rng(0)
    positions = np.array([np.r_[:70, :58, :22], np.r_[:150]])  # One sample begins with a chunk, and one inside it.
    queries, keys, values = rng.normal(size=(3, 2, 150, 2, 4)) / 2
    decays, strengths = -0.1 * rng.random((2, 150, 2)), rng.random((2, 150, 2))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    expected, state = np.zeros_like(values), np.zeros((4, 4))
    for row, head, at in np.ndindex(2, 2, 150):
        one = row, at, head
        state = np.exp(decays[one]) * state * (positions[row, at] > 0)
        state = state + np.outer(keys[one], strengths[one] * (values[one] - keys[one] @ state))
        expected[one] = queries[one] @ state
    found = over_packed_rows(DeltaInputs(queries, keys, values, decays, strengths), positions)
    np.testing.assert_allclose(found, expected, atol=1e-4)
