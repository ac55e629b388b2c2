from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest
from flax import nnx

import jspec
from jspec.devices import kernels
from jspec.devices.head_shapes import head_shapes
from jspec.devices.tuning_file import add_tuning, read_tuning, tuning_file
from jspec.heads.random_weights import random_target
from jspec.identity import describe
from jspec.models.families.llama import Llama
from jspec.models.weights import cast
from jspec.workflows.tune import TuneOptions, tune_kernels
from pallas_kernels.checks import tuning
from pallas_kernels.checks.tuning import Tuned, Workload
from pallas_kernels.common import HeadShape
from pallas_kernels.tree_attention.blocks import Blocks, Problem
from tests.support.kernels import described_target

TRITON = Problem("pallas", "bfloat16", 64, heads=1, rows=4, slots=1024)
SIZES = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
SIZES |= {"vocab_size": 8, "max_position_embeddings": 64}


def small_target(dtype):
    return cast(Llama(SIZES, nnx.Rngs(0)), dtype)


def test_the_search_climbs_to_the_fastest_blocks_that_are_right(monkeypatch):
    workload = Workload.random(1, 1024, 4, HeadShape.plain(1, 1, 64), "bfloat16")
    expected = workload.expected()

    def measure(self, attend):
        found = attend.keywords["blocks"]
        if found.stages == 4:
            raise ValueError("Too much shared memory.")
        return 1 / found.splits / found.stages, expected + (found.splits > 8)

    monkeypatch.setattr(Workload, "measure", measure)
    assert tuning.tune("pallas", workload, trials=30) == Tuned(TRITON, Blocks(16, 64, splits=8, stages=3), 1 / 24)
    expected = expected + 1
    assert tuning.tune("pallas", workload, trials=30).seconds is None


def test_what_is_tuned_is_stored_used_and_recorded():
    target = small_target("float32")
    before = describe(jspec.build_decoder(target, kernel="pallas"))["tuning"]
    (found,) = tune_kernels(target, TuneOptions(batch_sizes=(1,), max_lengths=(64,), nodes=(4,), trials=2))
    assert found.seconds > 0 and read_tuning() == [found]
    add_tuning(replace(found, blocks=Blocks(16, 32, 3, 4)))
    decoder = jspec.build_decoder(target, kernel="pallas")
    assert describe(decoder)["tuning"] != before
    assert dict(jspec.start(decoder, [[1]], jspec.Settings()).cache.tuning) == {found.problem: Blocks(16, 32, 3, 4)}
    tuning_file().write_text('{"format_version": 1, "tuned": [3]}')
    with pytest.raises(jspec.JspecError, match="Delete it"):
        jspec.build_decoder(target, kernel="pallas")


@pytest.fixture
def on_a_card(monkeypatch):
    monkeypatch.setattr(kernels, "card_generation", lambda: 9)
    monkeypatch.setattr(kernels, "why_not", lambda *_: None)


@pytest.mark.usefixtures("on_a_card")
@pytest.mark.parametrize(
    ("mosaic_seconds", "chosen"),
    [([], "mosaic"), ([0.5, 1.5], "mosaic"), ([0.9, 1.5], "pallas"), ([0.1, None], "pallas")],
)
def test_auto_takes_mosaic_unless_tuning_found_it_wrong_or_slower(mosaic_seconds, chosen, monkeypatch):
    for slots, seconds in zip((1024, 2048), mosaic_seconds, strict=False):
        add_tuning(Tuned(replace(TRITON, slots=slots), Blocks(16, 64, 1, 2), 1.0))
        add_tuning(Tuned(replace(TRITON, slots=slots, kernel="mosaic"), Blocks(64, 64, 1, 2), seconds))
    monkeypatch.setattr(kernels, "remembered_check", lambda *_: None)
    assert kernels.resolve_kernel("auto", described_target()) == chosen


def test_a_kernel_that_cannot_run_says_what_it_needs():
    with pytest.raises(jspec.JspecError, match="'mosaic' needs bfloat16"):
        jspec.build_decoder(small_target("float32"), kernel="mosaic")


def test_every_shape_of_head_counts_in_the_choice_of_a_kernel():
    def shapes_only(**own):
        return jax.eval_shape(lambda: random_target(SIZES | own, "float32"))

    kinds = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
    gemma = shapes_only(model_type="gemma4_text", num_key_value_heads=1, vocab_size_per_layer_input=8, **kinds)
    assert head_shapes(gemma) == [HeadShape.plain(1, 1, 256), HeadShape.plain(1, 1, 512)]
    # As a `Checkpoint`, which has no layers of its own.
    assert head_shapes(SimpleNamespace(shapes=gemma, layer_config=gemma.layer_config)) == head_shapes(gemma)
    narrow = shapes_only()
    assert kernels.resolve_kernel("pallas", narrow) == "pallas"
    for target, drafter in ((gemma, "none"), (narrow, jspec.ModelDrafter(shapes_only(head_dim=512), narrow))):
        with pytest.raises(jspec.JspecError, match="at most 256 in float32, not 512"):
            jspec.build_decoder(target, drafter, kernel="pallas")
