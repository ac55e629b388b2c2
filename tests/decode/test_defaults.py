"""What a decoder is, and is recorded as, when the user says nothing. None of this compiles a round."""

import json
import shutil
from pathlib import Path

import pytest

import jspec
from jspec.cli.bench import Bench
from jspec.cli.parsing import parse
from jspec.common.options import changed, from_flat, to_flat
from jspec.identity import describe, for_settings
from jspec.storage.files import read_json
from jspec.storage.identity import by_content, differences, without
from jspec.storage.migrations.identities import rename_methods
from jspec.storage.migrations.results import FORMAT
from jspec.verifiers import Match, Rejection, Typical
from jspec.workflows.bench import with_stored_defaults
from jspec.workflows.options import Run
from tests.support.audits import AlwaysFirstChild, NoResidual
from tests.support.blocks import random_block_head
from tests.support.decoding import Scripted
from tests.support.models import make_drafter
from tests.support.paths import ROOT

RELEASE = ROOT / "tests/release/6d2745a"
GREEDY, SAMPLED = jspec.Settings(), jspec.Settings(temperature=1)


def stored(decoder, settings=None):
    return json.loads(json.dumps(describe(decoder, settings)))


@pytest.mark.parametrize(
    ("name", "depth"), [("eagle", 6), ("ngram", 10), ("eagle+ngram", 6), ("model", 4), ("dflash", 3), ("dspark", 4)]
)
def test_a_drafter_has_its_own_depth_is_coupled_and_has_its_name_as_an_object(name, depth, target):
    decoder = jspec.build_decoder(target, make_drafter(name, target), Match())
    assert (decoder.shape.depth, decoder.shape.width, decoder.shape.nodes) == (depth, 4, 16) and decoder.shape.coupled
    described = stored(decoder)
    assert (described["drafter"]["name"], described["verifier"]["name"]) == (name, "match")
    for kind in ("drafter", "verifier"):  # As the last release stored it.
        described[kind]["name"] = type(getattr(decoder, kind)).__name__
    rename_methods(described)
    assert described == stored(decoder)


@pytest.mark.parametrize(("block_size", "nodes"), [(16, 16), (17, 17)])
def test_a_block_head_drafts_its_whole_block(block_size, nodes, target, capsys):
    drafter = random_block_head(target, block_size=block_size).drafter()
    for one in (drafter, jspec.MergedDrafter(jspec.NgramDrafter(), drafter)):
        for width in (None, 1):
            shape = jspec.build_decoder(target, one, width=width).shape
            assert (shape.levels, shape.nodes) == (block_size - 1, nodes)
    assert jspec.build_decoder(target, drafter, nodes=8).shape.nodes == 8 and not capsys.readouterr().err


def test_what_cannot_couple_does_not_unless_it_is_asked_to(target):
    pairs = [(Scripted([]), "match"), (jspec.MergedDrafter(Scripted([]), Scripted([])), "match")]
    for drafter, verifier in (*pairs, ("ngram", "rejection"), ("ngram", "typical")):
        assert not jspec.build_decoder(target, drafter, verifier).shape.coupled
        with pytest.raises(jspec.JspecError, match=r"cannot be coupled|coupled needs the verifier 'match'"):
            jspec.build_decoder(target, drafter, verifier, coupled=True)


def test_a_greedy_run_is_the_uncoupled_one(target):
    default, uncoupled = (jspec.build_decoder(target, "ngram", coupled=value) for value in (None, False))
    assert for_settings(default, GREEDY).shape == uncoupled.shape != for_settings(default, SAMPLED).shape
    assert stored(default, GREEDY) == stored(uncoupled, GREEDY)


@pytest.mark.parametrize(("flag", "value"), [([], None), (["--coupled"], True), (["--no-coupled"], False)])
def test_coupled_is_a_pair_of_flags(flag, value):
    assert parse(Bench, "bench", ["--drafter", "ngram", *flag, "--out", "out"]).method.coupled is value


class Undeclared(jspec.Verifier):
    verify = AlwaysFirstChild.verify


class Declared(Undeclared):
    lossless = True


class SameText(Undeclared):
    same_text = True


class Renamed(Rejection):
    def helper(self):
        pass


@pytest.mark.parametrize(
    ("verifier", "lossless"),
    [
        *((one, None) for one in (Undeclared, AlwaysFirstChild, NoResidual)),
        *((one, True) for one in (Match, Rejection, Declared, SameText, Renamed)),
        (Typical, False),
    ],
)
def test_only_a_verifier_that_says_so_is_recorded_as_lossless(verifier, lossless, target):
    assert stored(jspec.build_decoder(target, "ngram", verifier()))["verifier"]["lossless"] is lossless


@pytest.mark.parametrize(
    ("method", "settings", "changed_algorithm"),
    [
        ({"coupled": True}, SAMPLED, "coupling"),
        ({"verifier": "rejection"}, GREEDY, "greedy_rejection"),
        ({"coupled": True}, GREEDY, None),
        ({"verifier": "rejection"}, SAMPLED, None),
        ({"verifier": "block", "width": 1}, GREEDY, None),
    ],
)
def test_an_old_run_is_taken_for_a_new_one_only_if_its_rounds_are_the_same(method, settings, changed_algorithm, target):
    decoder = jspec.build_decoder(target, make_drafter("eagle", target), **method)
    old = stored(decoder, settings) | {"algorithms": {"sampling": 1, "decoding": 1}}
    expected = [f"algorithms.{changed_algorithm} was None and is now 2"] if changed_algorithm else []
    assert differences(old, describe(decoder, settings)) == expected


def test_an_old_manifest_states_the_defaults_that_it_had():
    options = from_flat(Run, read_json(RELEASE / "with-shipped-head/summary.json", FORMAT)["manifest"]["options"])
    assert (options.method.depth, options.method.coupled, options.spread) == (4, False, True)
    assert [prompt.id for prompt in options.load_prompts()] == [jspec.load_prompts("builtin")[0].id]


def test_an_old_run_of_a_users_verifier_is_no_longer_called_lossless(target, tmp_path):
    folder, decoder = (
        shutil.copytree(RELEASE / "rejection", tmp_path / "run"),
        jspec.build_decoder(target, "ngram", Declared()),
    )
    for path in (folder / "run.json", folder / "summary.json"):
        path.write_text(path.read_text().replace('"name": "rejection"', '"name": "Declared"'))
    assert jspec.Results.load(folder).lossless is None
    old, now = read_json(folder / "run.json", FORMAT)["settings"]["verifier"], by_content(describe(decoder))["verifier"]
    assert differences(old, without(now, "source")) == []


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({}, {"depth": 4, "coupled": False}),
        ({"depth": 7, "coupled": True, "subset": 2}, {}),
        ({"drafter": "none", "limit": 2}, {"coupled": False, "spread": True}),
        ({"growth": "fixed", "growth_options": {"paths": "[[0]]"}}, {"coupled": False}),
    ],
)
def test_an_old_folder_keeps_its_defaults_for_options_that_are_unset(given, kept):
    options = changed(Run(), **{"drafter": "ngram"} | given)
    for header in ("results/run.json", "experiment/experiment.json"):
        assert to_flat(with_stored_defaults(options, RELEASE / header)) == to_flat(options) | kept
    assert with_stored_defaults(options, Path("new/run.json")) == options
