import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jspec
from jspec.deploy.check import check_head
from jspec.heads.files import describe_for, empty_head
from jspec.heads.formats.reading import HeadFiles
from jspec.heads.formats.writing import stored_variables
from jspec.models.families.llama import Llama
from tests.support.blocks import SCALED, random_block_head, slow_block_states, slow_log_probs
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import edit_json

FEATURES = np.random.default_rng(0).normal(size=(9, 96))


@pytest.fixture
def target():
    return tiny_target(num_hidden_layers=8)


def exported(target, folder, format="dflash", **options):
    is_reduced = format == "jspec" or (format == "speculators" and options.get("arch") != "dflash2")
    head = random_block_head(target, taps=(2, 4, 6), vocabulary=is_reduced, **options)
    jspec.save_head(head, folder) if format == "jspec" else jspec.export_head(head, target, format, folder)
    return head


@pytest.mark.parametrize("format", ["jspec", "dflash", "speculators"])
@pytest.mark.parametrize(
    "options",
    [
        {"windows": (6, 6)},
        {"windows": (6, 0), "causal_windows": False},
        {"shifted": True},
        {"arch": "dflash2", "windows": (6, 0)},
        {"arch": "dflash2", "windows": (6, 6), "causal_windows": True},
        {"arch": "dspark", "windows": (6, 0)},
    ],
)
def test_a_head_comes_back_as_it_was(target, format, options, tmp_path):
    head, again = exported(target, tmp_path, format, **options), jspec.load_head(tmp_path, target)
    assert (again.taps, again.drafter_name, bool(again.confidence_head)) == (
        head.taps,
        head.drafter_name,
        bool(head.confidence_head),
    )
    ours, theirs = (
        [slow_log_probs(one, state, 7) for state in slow_block_states(one, FEATURES, 7)] for one in (again, head)
    )
    np.testing.assert_array_equal(ours, theirs)
    assert not check_head(tmp_path, str(checkpoint(num_hidden_layers=8))).problems


OWN = {"mask_token_id": 5, "target_layer_ids": [1, 3, 5]}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention"] * 2}


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"dflash_config": OWN | {"sample_from_anchor": True}}, {"shifted": True}),
        ({"sample_from_anchor": True, "eagle_aux_hidden_state_layer_ids": [2, 4, 6]}, {"shifted": True}),
        ({"architectures": ["Qwen3DSparkModel"], "sample_from_anchor": False}, {}),
        ({"dflash_config": OWN | {"causal_head": True}}, {"causal": True}),
        ({"dflash_config": OWN | {"causal_head": False, "output_multiplier": 1.0, "unset": None}}, {}),
        (SLIDING | {"dflash_config": OWN | {"swa_window_size": 7}}, {"windows": (7, 7)}),
        ({"use_swa": True, "swa_window_size": 7, "is_causal": True}, {"windows": (7, 7), "causal": True}),
        ({"use_swa": True, "swa_window_size": 7}, {"windows": (7, 7), "causal_windows": False}),
        (SLIDING | {"is_causal": False}, {"windows": (9, 9), "causal_windows": False}),
        (SLIDING | {"dflash_config": OWN | {"causal": False}}, {"windows": (9, 9), "causal_windows": False}),
        ({"output_multiplier": 2, "dflash_config": OWN | SCALED}, SCALED),
        ({"output_multiplier": 2, "final_logit_softcapping": 0}, {"output_multiplier": 2}),
        (SLIDING | {"layer_types": ..., "max_window_layers": 1}, {"windows": (0, 9)}),
        ({"partial_rotary_factor": 0.25, "rope_scaling": {"mrope_section": [1, 1, 0]}}, {}),
    ],
)
def test_a_key_is_read_as_its_authors_read_it(target, changes, options, tmp_path):
    head = exported(target, tmp_path, mask_token=5)
    edit_json(tmp_path / "config.json", **changes)
    loaded = jspec.load_head(tmp_path, target)
    assert loaded.config == replace(head.config, confidence_with_markov=False, **options)
    assert loaded.layer_config == head.layer_config


def test_dflash2_has_the_defaults_of_speculators_and_takes_either_name_for_its_tables(target, tmp_path):
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    head, file = (
        exported(target, tmp_path, "speculators", arch="dflash2", windows=(6, 6), **sizes),
        tmp_path / "model.safetensors",
    )
    edit_json(tmp_path / "config.json", sliding_window_non_causal=..., **dict.fromkeys(sizes, ...))
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({key.replace("codebook", "codebook.weight"): one for key, one in tensors.items()}, file)
    loaded = jspec.load_head(tmp_path, target)
    assert loaded.config == replace(head.config, confidence_with_markov=False)
    np.testing.assert_array_equal(*(one.candidate_selector.successor_codebook[...] for one in (loaded, head)))
    edit_json(tmp_path / "config.json", output_multiplier=2)  # Neither speculators nor vLLM would apply it.
    with pytest.raises(jspec.JspecError, match="it uses output_multiplier = 2"):
        jspec.load_head(tmp_path, target)


def test_the_published_dflash2_config_gives_the_published_number_of_weights(tmp_path):
    """Of z-lab/Qwen3.8-27B-DFlash2. Its target is a stand-in of the same width, depth and vocabulary."""
    sizes = {"hidden_size": 5120, "intermediate_size": 17_408, "num_attention_heads": 32, "num_key_value_heads": 8,
             "head_dim": 128, "vocab_size": 248_320, "rope_theta": 1e7, "max_position_embeddings": 4096}  # fmt: skip
    own = {"block_size": 8, "mask_token_id": 248_070, "target_layer_ids": [5, 19, 33, 47, 61], "conv_kernel_size": 2,
           "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}  # fmt: skip
    config = sizes | {
        "architectures": ["DFlash2DraftModel"], "model_type": "qwen3", "num_hidden_layers": 5, "is_causal": False,
        "layer_types": ["sliding_attention"] * 5, "sliding_window": 2048, "dflash_config": own,
    }  # fmt: skip

    def build():
        target = Llama(sizes | {"num_hidden_layers": 64}, nnx.Rngs(0))
        found = describe_for(target, HeadFiles(tmp_path, config, {}, 64), "published")
        return empty_head(found, target, None, "published", lambda *_: False)

    head = jax.eval_shape(build)
    weights = [np.prod(variable.shape) for variable in stored_variables(head).values()]
    assert (len(weights), sum(weights)) == (81, 1_924_404_480)
    assert (head.taps, head.windows, head.is_causal(0)) == ((6, 20, 34, 48, 62), (2048,) * 5, False)


def test_a_mask_embedding_in_its_own_file_is_refused(target, tmp_path):
    exported(target, tmp_path)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(jspec.JspecError, match=r"it uses mask_embedding\.pt"):
        jspec.load_head(tmp_path, target)


@pytest.mark.parametrize("windows", [(), (6, 6)])
def test_vllm_gives_an_export_the_mask_that_it_was_trained_with(target, windows, tmp_path):
    head = exported(target, tmp_path, "speculators", windows=windows)
    config = json.loads((tmp_path / "config.json").read_text())
    all_causal = not config["sliding_window_non_causal"]  # vLLM 0.36.0 applies this to every layer of a DFlash head.
    assert [head.is_causal(layer) for layer in range(2)] == [all_causal] * 2


def test_a_head_with_both_kinds_of_layer_goes_to_vllm_in_z_labs_layout(target, tmp_path):
    head = exported(target, tmp_path / "out", windows=(6, 0))
    assert jspec.load_head(tmp_path / "out", target).windows == (6, 0)
    with pytest.raises(jspec.JspecError, match=r"mix of sliding and full layers.*Use the format dflash"):
        jspec.export_head(head, target, "speculators", tmp_path / "refused")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DFlash2DominoDraftModel"]}, "is a DFlash2DominoDraftModel, a variant that jspec does not"),
        ({"architectures": ["DFlash2DraftModel"]}, "has no conv_kernel_size"),
        *(
            ({"dflash_config": OWN | {key: 2}}, f"it uses dflash_config.{key} = 2")
            for key in ("conv_kernel_size", "attention_value_scale", "new")
        ),
        ({"is_neox_style": False, "logit_scale": 2}, "it uses is_neox_style = false, logit_scale = 2"),
        ({"markov_rank": 4, "output_multiplier": 2}, "a Markov head cannot have output_multiplier"),
        ({"dflash_config": OWN | {"causal_head": True}, "is_causal": False}, "sets causal_head, but"),
        (SLIDING | {"use_sliding_window": False}, "sliding layers but no window"),
        ({"dflash_config": OWN | {"projector_type": "domino"}}, "the projector 'domino'"),
        ({"markov_rank": 4, "markov_head_type": "rnn"}, "a Markov head of type 'rnn'"),
        ({"dflash_config": OWN | {"target_layer_ids": [1, 3, 7]}}, "taps the target's last layer"),
        ({"dflash_config": OWN | {"mask_token_id": 99}}, "mask token 99 is outside the vocabulary"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}, "not its target_layer_ids plus 1"),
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
