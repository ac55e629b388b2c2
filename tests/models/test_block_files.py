import numpy as np
import pytest

import jspec
from jspec.heads.check import check_head
from tests.support.blocks import random_block_head, slow_block_logits, slow_correction
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import edit_json

FEATURES = np.random.default_rng(0).normal(size=(9, 96))


@pytest.fixture
def target():
    return tiny_target(num_hidden_layers=8)


def exported(target, folder, format="dflash", **options):
    head = random_block_head(target, taps=(2, 4, 6), vocabulary=format != "dflash", **options)
    jspec.save_head(head, folder) if format == "jspec" else jspec.export_head(head, target, format, folder)
    return head


@pytest.mark.parametrize("format", ["jspec", "dflash", "speculators"])
@pytest.mark.parametrize("options", [{"windows": (6, 0)}, {"shifted": True}, {"arch": "dspark"}])
def test_a_head_comes_back_as_it_was(target, format, options, tmp_path):
    head, again = exported(target, tmp_path, format, **options), jspec.load_head(tmp_path, target)
    assert (again.taps, again.drafter_name, bool(again.confidence_head)) == (
        head.taps,
        head.drafter_name,
        bool(head.confidence_head),
    )
    ours, theirs = (slow_block_logits(one, FEATURES, 7) + slow_correction(one, 7) for one in (again, head))
    np.testing.assert_array_equal(ours, theirs)
    assert not check_head(tmp_path, str(checkpoint(num_hidden_layers=8))).problems


OWN = {"mask_token_id": 5, "target_layer_ids": [1, 3, 5]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "is a DFlash2DraftModel, a variant that jspec does not have"),
        ({"dflash_config": OWN | {"conv_kernel_size": 2}}, "it uses conv_kernel_size"),
        ({"dflash_config": OWN | {"projector_type": "domino"}}, "the projector 'domino'"),
        ({"markov_rank": 4, "markov_head_type": "rnn"}, "a Markov head of type 'rnn'"),
        ({"is_causal": False, "sliding_window": 9, "layer_types": ["sliding_attention"] * 2}, "not causal"),
        ({"dflash_config": OWN | {"target_layer_ids": [1, 3, 7]}}, "taps the target's last layer"),
        ({"dflash_config": OWN | {"mask_token_id": 99}}, "mask token 99 is outside the vocabulary"),
        ({"num_target_layers": 36}, "for a target of 36 layers"),
        ({"vocab_size": 99}, "vocabulary 99"),
    ],
)
def test_a_variant_or_a_head_for_another_target_is_refused_by_name(target, changes, message, tmp_path):
    exported(target, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_head(tmp_path, target)


def test_a_format_that_cannot_express_a_head_names_one_that_can(target, tmp_path):
    for head, format in (
        (random_block_head(target), "dflash"),
        (random_block_head(target), "specforge"),
        (random_head(target), "dflash"),
    ):
        with pytest.raises(jspec.JspecError, match=r"cannot express.*Use the format.*speculators"):
            jspec.export_head(head, target, format, tmp_path)
