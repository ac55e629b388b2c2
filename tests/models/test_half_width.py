"""Weights that fit bfloat16 take half the memory on a CPU, and nothing else can tell."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jspec
from jspec.common import half_width
from jspec.common.half_width import as_stored, halved, holds_halves, stored
from pallas_kernels import native
from pallas_kernels.half_width import is_half, widen
from tests.support.models import checkpoint, random_head, write_model

pytestmark = pytest.mark.skipif(not native.available(), reason="the C++ back end is not built")

IDS = np.array([[3, 9, 4, 1, 7, 7, 2, 5]])
SETTINGS = jspec.Settings(max_new_tokens=12, logprobs=True, end_tokens=())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A bfloat16 checkpoint, and transformers' model of it in float32."""
    folder = tmp_path_factory.mktemp("bfloat16")
    model = write_model(folder, num_hidden_layers=1, tie_word_embeddings=True).bfloat16()
    model.save_pretrained(folder)
    return folder, type(model).from_pretrained(folder, dtype="float32")


@pytest.fixture
def half(saved):
    return jspec.load_target(saved[0])


def wide_copy(tree):
    return jax.tree.map(jnp.copy, tree)


def stored_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(as_stored(tree)))


def loss(model):
    def attend(layer, queries, keys, values):
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True)

    logits = model.logits(model.forward(IDS, np.indices(IDS.shape)[1], attend)[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], IDS[:, 1:]).mean()


def test_only_values_that_widen_exactly_are_halved():
    fitting = np.array([0.0, -0.0, 1.5, -3e38, np.inf, 2.0**-130], np.float32).astype(jnp.bfloat16).astype(np.float32)
    assert np.asarray(widen(jnp.asarray(halved(fitting)))).tobytes() == fitting.tobytes()
    assert halved(np.append(np.ones(100, np.float32), np.float32(1 + 2**-8))) is None
    assert halved(np.float16([1 + 2**-10])) is None


def test_a_bfloat16_checkpoint_takes_half_the_memory_and_reads_as_float32(half, saved):
    wide = wide_copy(half)
    assert stored_bytes(half) < 0.51 * stored_bytes(wide)
    assert half.dtype == jnp.float32 and {leaf.dtype for leaf in jax.tree.leaves(half)} == {jnp.dtype("float32")}
    theirs = saved[1].model.layers[0].self_attn.q_proj.weight.detach().numpy()
    np.testing.assert_array_equal(half.layers[0].self_attn.q_proj.weight[...], theirs)
    assert half.identity() == wide.identity() == jspec.load_target(saved[0], layers=False).identity()


def test_weights_that_do_not_fit_stay_wide_and_so_do_other_dtypes(saved):
    assert not holds_halves(jspec.load_target(checkpoint()))
    assert not holds_halves(jspec.load_target(saved[0], dtype="bfloat16"))


def test_a_write_keeps_every_bit(half):
    weight = half.layers[0].mlp.down_proj.weight
    before = np.asarray(weight[...])
    weight[0, 0] += 1e-6
    assert weight[0, 0] == before[0, 0] + np.float32(1e-6) != before[0, 0]
    np.testing.assert_array_equal(weight[1:], before[1:])


def test_gradients_equal_pytorchs_and_no_optimiser_rounds_an_update(half, saved):
    import torch

    saved[1](torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    theirs = saved[1].model.layers[0].mlp.down_proj.weight
    gradient = jax.jit(jax.grad(loss))(half)
    np.testing.assert_allclose(gradient.layers[0].mlp.down_proj.weight[...], theirs.grad, atol=1e-6)

    sgd = optax.sgd(1e-4)  # Far below bfloat16's steps.
    by_optax = optax.apply_updates(half, sgd.update(gradient, sgd.init(half))[0])
    nnx.Optimizer(half, sgd, wrt=nnx.Param).update(half, nnx.state(gradient, nnx.Param))
    for model in (by_optax, half):
        expected = theirs.detach() - 1e-4 * theirs.grad
        np.testing.assert_allclose(model.layers[0].mlp.down_proj.weight[...], expected, atol=1e-7)


def test_a_decoder_is_compiled_ahead_of_time(half):
    decoder = jspec.build_decoder(half, "none")
    embed = jax.jit(lambda decoder: decoder.target.embed_tokens(IDS)).lower(decoder).compile()
    np.testing.assert_array_equal(embed(decoder), half.embed_tokens.weight[...][IDS])


def test_an_engine_widens_nothing_and_compiles_again_only_for_weights_that_do_not_fit(half, monkeypatch, compilations):
    head, wide = random_head(half, taps=(0, 1)), wide_copy(half)
    assert stored(head.embed_tokens.weight) is stored(half.embed_tokens.weight)
    with monkeypatch.context() as patch:
        patch.setattr(half_width, "_widened", None)
        decoder = jspec.build_decoder(half, head.drafter(), depth=2, width=2, coupled=False)
        engine = jspec.Engine(decoder, jspec.EngineConfig(max_length=32))
        (first,) = engine.generate([IDS[0].tolist()], SETTINGS)

    def after_update(target):
        engine.update_weights(target=target)
        compilations.clear()
        return engine.generate([IDS[0].tolist()], SETTINGS)[0]

    assert after_update(wide).logprobs == first.logprobs and not compilations
    assert is_half(stored(engine.decoder.target.embed_tokens.weight))
    wide.layers[0].self_attn.o_proj.weight[...] *= 1.001
    assert after_update(wide).logprobs != first.logprobs and compilations
    after_update(jax.tree.map(lambda weight: weight * 1.001, half))
    assert not compilations
    last = after_update(half)  # Now in wide storage.
    assert (last.token_ids, last.rounds, last.logprobs) == (first.token_ids, first.rounds, first.logprobs)
    assert not compilations
