import jax
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec.data.sample import CorpusSample
from jspec.data.sample_table import SampleTable
from jspec.deploy.check import check_head
from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.models.families.llama import Llama
from jspec.training.features import compute_features
from jspec.training.first_head import show_features
from jspec.training.packing import Packing, pack
from tests.support.heads import unroll
from tests.support.models import tiny_target

SIZES = {"hidden_size": 192, "intermediate_size": 32, "num_attention_heads": 3, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 400, "max_position_embeddings": 512, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def wide():
    return Llama(SIZES, nnx.Rngs(0))


def head_for(target, **options):
    return Eagle3(Eagle3Config(**{"taps": (0, 1), "rope_theta": 1e9} | options), target, None, nnx.Rngs(0))


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({"wired": True}, 0.8, 1), ({"wired": True, "taps": (1, 1)}, 0.7, 1), ({"kv_heads": 3}, 0, 0.1)],
)
def test_an_untrained_wired_head_continues_a_repeat(wide, options, least, most):
    rng, head = np.random.default_rng(0), head_for(wide, **options)
    tokens = np.tile(rng.permutation(400)[:150], 2)
    other_text = [CorpusSample(rng.permutation(400)[:300], ((1, 300),)) for _ in range(8)]

    def taps_in(row):
        features = np.split(np.asarray(compute_features(wide, row, (0, 1)))[0], 3, axis=-1)
        return np.hstack([features[tap] for tap in head.taps])

    show_features(head, Packing(SampleTable.of(other_text), 300), taps_in, seed=0)
    rows = pack([CorpusSample(tokens, (), "")], 300)
    features = taps_in(rows)[None]
    logits = jax.jit(lambda head: head.logits(unroll(head, rows, features, 1)))(head)[0, 0, 151:-1]
    assert least <= (np.argsort(-logits)[:, :4] == tokens[152:, None]).any(axis=1).mean() <= most


def test_a_stored_head_keeps_its_layer_and_weights(wide, tmp_path):
    head = head_for(wide, wired=True)
    jspec.save_head(head, tmp_path)
    loaded = jspec.load_head(tmp_path, wide)
    assert (loaded.layer_config.kv_heads, loaded.layer_config.rope.theta) == (3, 1e9)
    np.testing.assert_array_equal(loaded.fc.weight[...], head.fc.weight[...])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wired": True, "kv_heads": 1}, "as many"),
        ({"kv_heads": 2}, "divide"),
    ],
)
def test_options_that_do_not_fit(wide, options, message):
    with pytest.raises(jspec.JspecError, match=message):
        head_for(wide, **options)


def test_the_default_head_is_wired_and_every_server_reads_it(tmp_path):
    target = tiny_target(num_hidden_layers=7, num_attention_heads=4, head_dim=4, hidden_size=16)
    corpus = jspec.Corpus.of([jspec.Sample(0, 0, None, [2, 3, 4], [5, 6, 7, 8, 9], None, "length", [])])
    head = jspec.train(target, corpus, jspec.TrainConfig(steps=0))
    assert head.config.wired and head.taps == (2, 3, 4)
    for format, server in (("safeailab", None), ("specforge", "sglang"), ("speculators", "vllm")):
        jspec.export_head(head, target, format, tmp_path / format)
        assert check_head(tmp_path / format, target.origin.name, server).problems == []
    with pytest.raises(jspec.JspecError, match="new eagle3 head"):
        jspec.TrainConfig(recipe="large", arch="dflash")
