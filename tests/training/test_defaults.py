"""What unset options get, today and in a stored run."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jspec
from jspec.common.sharding import make_mesh
from jspec.data.sample_table import SampleTable
from jspec.models.layers import LayerConfig
from jspec.storage.identity import ResultStore, options_of
from jspec.training.recipes import best_defaults, row_length
from jspec.training.run_folder import stored_defaults

SMOL, WIDE = LayerConfig(576, 1536, 9, 3, 64), LayerConfig(4096, 14_336, 32, 8, 128)
WIRED = {"wired": True, "rope_theta": 1e9, "taps": (2, 15, 27)}


def sizes_of(layer=SMOL, mesh=None):
    sizes = {"vocab_size": 49_152, "max_positions": 32_768, "layers": range(30)}
    return SimpleNamespace(layer_config=layer, hidden_size=layer.hidden_size, mesh=mesh, **sizes)


def samples(count=100, length=200, distinct=200):
    ids = np.arange(max(length, distinct), dtype=np.int32) % distinct
    parts = np.array_split(ids, -(-len(ids) // length))
    table = SampleTable.of([jspec.CorpusSample(part, ((1, len(part)),)) for part in parts])
    return table.take(np.arange(count) % len(table))


@pytest.fixture(autouse=True)
def dense_attention(monkeypatch):
    monkeypatch.setattr(jspec.TrainConfig, "kernel_for", lambda *_: "xla")


def chosen(target=None, table=None, has_init=False, **options):
    config, target, table = jspec.TrainConfig(**options), target or sizes_of(), table or samples()
    defaults = best_defaults(config, target, table, has_init)
    settled = defaults.settle(defaults.fill(config), 5000, has_init)
    length = row_length(table, settled, target, defaults.longest_row)
    return options_of(settled) | {"recipe": defaults.recipe, "row_length": length}


LONG = {"table": samples(30_000, 2000), "target": sizes_of(WIDE)}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"optimizer": "muon", "learning_rate": 5e-3, "sampled_vocab": 2048, "arch_options": WIRED, "steps": 1000}),
        (LONG, {"recipe": "large", "unroll": 7, "learning_rate": 5e-5, "arch_options": {}, "steps": 5000}),
        (LONG | {"steps": 100}, {"recipe": "small"}),
        (LONG | {"target": sizes_of()}, {"recipe": "small"}),
        # Options that are given win, even where they were once the defaults.
        ({"recipe": "large", "unroll": 3, "draft_vocab": 8192}, {"unroll": 3, "draft_vocab": 8192}),
        ({"recipe": "small", "optimizer": "adamw"}, {"optimizer": "adamw", "learning_rate": 1.5e-3}),
        ({"recipe": "small", "learning_rate": 1e-3}, {"optimizer": "muon", "learning_rate": 1e-3}),
        ({"learning_rate": 1e-4}, {"optimizer": "adamw", "arch_options": WIRED}),
        ({"betas": (0.9, 0.95)}, {"optimizer": "adamw"}),
        ({"sampled_vocab": 0}, {"sampled_vocab": None}),
        ({"arch_options": {"wired": False}}, {"arch_options": {"wired": False}}),
        ({"arch_options": {"kv_heads": 3}}, {"arch_options": {"kv_heads": 3}}),
        ({"arch_options": {"taps": (1, 2, 3), "rope_theta": None}}, {"arch_options": WIRED | {"taps": (1, 2, 3)}}),
        ({"recipe": "plain"}, {"optimizer": "adamw", "sampled_vocab": None, "arch_options": {}}),
        ({"arch": "dflash", "target": sizes_of(WIDE)}, {"learning_rate": 1.5e-3 / 4}),
        # The vocabulary follows the corpus, and what the head's formats can hold.
        ({}, {"draft_vocab": 8192}),
        ({"table": samples(distinct=12_000)}, {"draft_vocab": 32_768}),
        ({"arch": "dflash"}, {"draft_vocab": 49_152, "sampled_vocab": 8192}),
        ({"arch": "eagle1"}, {"draft_vocab": 49_152}),
        # Rows fit long replies, and every device gets one.
        ({"table": samples(length=6000)}, {"row_length": 6016, "batch_tokens": 6016, "sampled_vocab": 6016}),
        ({"table": samples(length=20_000)}, {"row_length": 7168}),
        ({"table": samples(length=1000), "target": sizes_of(mesh=make_mesh(4))}, {"batch_tokens": 4096}),
        # A warm-up never takes much of a run.
        ({"has_init": True, "steps": 6}, {"warmup_steps": 1, "learning_rate": 3e-4}),
        ({"has_init": True, "steps": 400}, {"warmup_steps": 50}),
    ],
)
def test_defaults(given, expected):
    found = chosen(**given)
    assert {name: found[name] for name in expected} == expected


def test_steps_and_epochs_exclude_each_other_whatever_their_values():
    with pytest.raises(jspec.JspecError, match="steps or epochs"):
        jspec.TrainConfig(steps=1000, epochs=2)


FIRST = json.loads((Path(__file__).parents[1] / "release/6d2745a/head/training.json").read_text())["settings"]
FIRST |= {"steps": 1000, "batch_tokens": 2048, "unroll": 3, "draft_vocab": 8192, "corpus": "c", "first_weights": "w"}
SMALL = {"optimizer": "muon", "learning_rate": 5e-3, "sampled_vocab": 2048}
SMALL |= {"arch_options": {"wired": True, "rope_theta": 1e9}}


def store_as_version_1(folder, **settings):
    folder.mkdir(exist_ok=True)
    arch_options = FIRST["arch_options"] | {"taps": None} | settings.pop("arch_options", {})
    header = {"format_version": 1, "settings": FIRST | settings | {"arch_options": arch_options}}
    (folder / "training.json").write_text(json.dumps(header))


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ({}, {}, {"optimizer": "adamw", "arch_options": {}, "learning_rate": 1.5e-3, "validation_depth": 4}),
        (SMALL, {"recipe": "small"}, SMALL),
        ({"epochs": 2}, {"epochs": 2}, {"steps": 6}),
        ({"init": "a", "epochs": 2, "warm_start_rate": 3e-4}, {"init": "a", "epochs": 2}, {"warmup_steps": 50}),
        ({"init": "a"}, {"init": "a"}, {"learning_rate": 1.5e-3, "warmup_steps": None}),
    ],
)
def test_a_stored_run_keeps_the_defaults_that_it_had(tmp_path, stored, given, expected):
    store_as_version_1(tmp_path, **stored)
    config, is_warm = jspec.TrainConfig(**given), "init" in given
    defaults = stored_defaults(tmp_path, config, {"corpus": "c"} | ({"first_weights": "w"} if is_warm else {}))
    found = options_of(defaults.settle(defaults.fill(config), 3, is_warm))
    assert {name: found[name] for name in expected} == expected and defaults.longest_row == 2048


def test_in_an_experiment_only_the_same_request_takes_a_stored_runs_defaults(tmp_path):
    store_as_version_1(tmp_path / "a", **SMALL)

    def is_found(corpus="c", **given):
        return stored_defaults(ResultStore(tmp_path), jspec.TrainConfig(**given), {"corpus": corpus}) is not None

    assert is_found(recipe="small")
    assert not (is_found() or is_found("other", recipe="small") or is_found(recipe="small", steps=2000))


def test_a_new_head_does_not_take_the_defaults_of_a_warm_start(tmp_path):
    store_as_version_1(tmp_path / "a", init="old")
    store, given = ResultStore(tmp_path), jspec.TrainConfig()
    assert stored_defaults(store, given, {"corpus": "c", "first_weights": "w"})
    assert not stored_defaults(store, given, {"corpus": "c", "first_weights": "other"})
    assert not stored_defaults(store, given, {"corpus": "c"})
