import jax
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec.data.sample import CorpusSample
from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.models.families.llama import Llama
from jspec.training.features import compute_features
from jspec.training.packing import pack
from tests.support.heads import unroll
from tests.support.models import tiny_target

SIZES = {"hidden_size": 192, "intermediate_size": 32, "num_attention_heads": 3, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 400, "max_position_embeddings": 512, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def wide():
    return Llama(SIZES, nnx.Rngs(0))


def head_for(target, **options):
    return Eagle3(Eagle3Config(**{"taps": (0, 1), "rope_theta": 1e9} | options), target, None, nnx.Rngs(0))


def test_an_untrained_wired_head_continues_a_repeat(wide):
    tokens = np.tile(np.random.default_rng(0).permutation(400)[:150], 2)
    rows = pack([CorpusSample(tokens, (), "")], 300)
    features = compute_features(wide, rows, (0, 1))[..., : 2 * 192]

    def share_in_the_top_four(head):
        head.calibrate(features[0])
        logits = jax.jit(lambda head: head.logits(unroll(head, rows, features, 1)))(head)[0, 0, 151:-1]
        return (np.argsort(-logits)[:, :4] == tokens[152:, None]).any(axis=1).mean()

    assert share_in_the_top_four(head_for(wide, wired=True)) > 0.8
    assert share_in_the_top_four(head_for(wide, kv_heads=3)) < 0.1


def test_a_stored_head_keeps_its_layer_and_weights(wide, tmp_path):
    head = head_for(wide, wired=True)
    jspec.save_head(head, tmp_path)
    loaded = jspec.load_head(tmp_path, wide)
    assert (loaded.layer_config.kv_heads, loaded.layer_config.rope.theta) == (3, 1e9)
    np.testing.assert_array_equal(loaded.fc.weight[...], head.fc.weight[...])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wired": True, "taps": (1, 0)}, "first tap"),
        ({"wired": True, "kv_heads": 1}, "as many"),
        ({"kv_heads": 2}, "divide"),
    ],
)
def test_options_that_do_not_fit(wide, options, message):
    with pytest.raises(jspec.JspecError, match=message):
        head_for(wide, **options)


def test_the_small_recipe_is_wired_where_it_can_be_and_yields_to_given_options(capsys):
    def trained(target, **options):
        corpus = jspec.Corpus.of([jspec.Sample(0, 0, None, [2, 3, 4], [5, 6, 7, 8, 9], None, "length", [])])
        return jspec.train(target, corpus, jspec.TrainConfig(steps=0, recipe="small", **options))

    roomy = tiny_target(num_hidden_layers=8, num_attention_heads=4, head_dim=4, hidden_size=16)
    head = trained(roomy, learning_rate=0.1)
    assert head.config.wired and head.taps == (0, 4, 5)
    assert "sets optimizer muon, wired True" in capsys.readouterr().err
    assert not trained(roomy, arch_options={"taps": (1, 2, 3)}).config.wired
    assert "wired start is left out" in capsys.readouterr().err
    with pytest.raises(jspec.JspecError, match="new eagle3 head"):
        jspec.TrainConfig(recipe="large", arch="dflash")
