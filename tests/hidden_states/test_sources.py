"""Stored files, a stand-in for vLLM and transformers' own model, against jspec's own pass."""

import shutil
from dataclasses import make_dataclass, replace

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.hidden_states import vllm_server
from jspec.hidden_states.checks import check_source
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.opening import open_source
from tests.support.decoding import decoder_for
from tests.support.hidden_states import (
    extracting,
    greedy_reply,
    nemotron_checkpoint,
    states_of,
    write_file,
    write_stored,
)
from tests.support.models import checkpoint, random_head, tiny_target

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("one_batch_size")
CONFIG, GREEDY = jspec.EngineConfig(batch_size=4, prefill_chunk=8), jspec.Settings(max_new_tokens=16)
PROMPTS = [jspec.Prompt(id, turns) for id, turns in enumerate([("hi", "ok"), ("a big cab",), ("lemon",), ("p",)])]
TAPS, LAYERS = (2, 0, jspec.FINAL_TAP), (0, 2, 3)
SAMPLES = [[0, *np.random.default_rng(seed).integers(6, 24, 10 + seed).tolist()] for seed in range(24)]
# Six layers, whose logits are far from uniform, as a real model's are.
SHARP = {"num_hidden_layers": 6, "initializer_range": 0.8}


def source_of(where, taps=TAPS, model=None, **options):
    config = HiddenStatesConfig(str(where), **{f"hidden_states_{name}": value for name, value in options.items()})
    return open_source(config, jspec.load_target(model or checkpoint(), layers=False), taps)


def assert_as_local(source):
    local = LocalSource(tiny_target(), 64).read(SAMPLES, TAPS)
    for ours, theirs in zip(local, source.read(SAMPLES, TAPS), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=2e-4)


def test_transformers_gives_the_features_that_jspec_computes():
    assert_as_local(source_of("transformers"))


def test_stored_files_serve_the_samples_that_they_begin_with_and_stay_as_they_are(tmp_path):
    write_stored(checkpoint(), tmp_path, [[*ids, 7, 8] for ids in SAMPLES[::-1]], LAYERS)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert_as_local(source := source_of(tmp_path))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert source_of(shutil.copytree(tmp_path, tmp_path / "moved")).identity() == source.identity()
    with pytest.raises(jspec.JspecError, match="holds the sample of 3 tokens"):
        source.require_samples([*SAMPLES, [0, 0, 0, 0]])


def test_a_stored_file_that_is_cut_short_or_a_link_is_left_out(tmp_path, capsys):
    folder = write_stored(checkpoint(), tmp_path / "states", SAMPLES[:3], LAYERS)
    whole = source_of(folder).identity()
    (folder / "hs_0.safetensors").write_bytes((folder / "hs_0.safetensors").read_bytes()[:-8])
    (folder / "hs_1.safetensors").symlink_to((folder / "hs_1.safetensors").rename(tmp_path / "outside"))
    source = source_of(folder)
    assert "2 files" in capsys.readouterr().err and source.identity() != whole
    source.require_samples(SAMPLES[2:3])
    for ids in SAMPLES[:2]:
        with pytest.raises(jspec.JspecError, match="No file in"):
            next(source.read([ids], TAPS))


def sharp_samples():
    return [(ids[:6] + greedy_reply(checkpoint(**SHARP), ids[:6], 20), 6) for ids in SAMPLES[:4]]


@pytest.mark.parametrize(
    ("stated", "stored", "options", "message"),
    [
        ((1, 4, 6), (1, 4, 6), {}, None),
        ((0, 4, 6), (0, 4, 6), {}, None),
        ((1, 4, 6), (1, 2, 4, 6), {}, r"are of 4 layers, and not of the 3 layers \[1, 4, 6\]"),
        ((1, 4, 6), (0, 3, 6), {}, "layer 1 are the target's embeddings"),
        ((0, 4, 6), (1, 5, 6), {}, "layer 0 are not the target's embeddings"),
        ((1, 4, 6), (4, 1, 6), {}, "layer 1 look deeper than those for layer 4"),
        ((1, 4, 6), (1, 4, 6), {"normed": True}, "layer 6 have been through the final norm"),
        ((0, 6), (0, 1), {}, "own tokens are unlikely"),
    ],
)
def test_wrong_layers_and_a_second_final_norm_are_caught(stated, stored, options, message, tmp_path):
    model, samples = checkpoint(**SHARP), sharp_samples()
    source = source_of(write_stored(model, tmp_path, [ids for ids, _ in samples], stored, **options), stated, model)
    if message is None:
        return check_source(source, samples)
    with pytest.raises(jspec.JspecError, match=message):
        check_source(source, samples)


def test_a_final_norm_that_is_missed_is_caught(monkeypatch):
    source = source_of("transformers")
    check_source(source, [(SAMPLES[0], 4)])
    monkeypatch.setattr(source, "final_states", lambda stream: stream[:, -1])
    with pytest.raises(jspec.JspecError, match="logits differ from transformers'"):
        check_source(source, [(SAMPLES[0], 4)])


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda states: states[..., :16], "have the shape"), (lambda states: states * np.nan, "infinities or NaN")],
)
def test_misshapen_or_broken_states_are_refused(change, message, tmp_path):
    write_file(tmp_path / "a.safetensors", SAMPLES[0], change(states_of(checkpoint(), SAMPLES[0], LAYERS)).copy())
    with pytest.raises(jspec.JspecError, match=message):
        next(source_of(tmp_path).read(SAMPLES[:1], TAPS))


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("nowhere", {}, "a folder, a URL or 'transformers'"),
        (".", {"layers": (0, 2)}, r"hold \[0, 2, 3\]"),
        (".", {"folder": "."}, "only used if hidden_states is a URL"),
        ("transformers", {"layers": LAYERS}, "only used if hidden_states is a folder or a URL"),
        ("http://127.0.0.1:9", {}, "Set hidden_states_folder"),
        ("http://me:secret@127.0.0.1:9", {"folder": "."}, "no password"),
    ],
)
def test_options_that_cannot_work_are_refused(where, options, message):
    with pytest.raises(jspec.JspecError, match=message):
        source_of(where, **options)


def test_streaming_waits_for_each_file_and_keeps_the_disk_within_its_bound(tmp_path):
    (mine := tmp_path / "mine.safetensors").write_text("kept")
    with extracting(checkpoint(), tmp_path, LAYERS) as server:
        assert_as_local(source := source_of(server.url, folder=str(tmp_path)))
        check_source(source, [(SAMPLES[-1], 4)])
    one_file = max(map(len, SAMPLES)) * (len(LAYERS) * 32 * 4 + 8) + 200
    assert 0 < server.most_bytes <= vllm_server.IN_FLIGHT * one_file < sum(map(len, SAMPLES)) * len(LAYERS) * 32 * 4
    assert list(tmp_path.iterdir()) == [mine] and "127.0.0.1" not in str(source.identity())


def test_a_server_whose_last_layer_is_another_is_caught(tmp_path):
    with extracting(model := checkpoint(**SHARP), tmp_path, (1, 3)) as server:
        source = source_of(server.url, (1,), model, folder=str(tmp_path))
        with pytest.raises(jspec.JspecError, match="the server's own next token is not"):
            check_source(source, sharp_samples())


@pytest.mark.parametrize("trick", ["elsewhere", "dots", "link", "linked lock", "the user's", "none"])
def test_nothing_outside_the_folder_and_no_file_of_the_users_is_read_or_deleted(trick, tmp_path):
    def decorate(body, _, response):
        response["choices"][0]["prompt_token_ids"] = ids = body["prompt"]
        name = f"cmpl-{body['request_id']}-0.safetensors"
        for path in (outside / name, outside / f"{name}.lock", shared / "mine.safetensors"):
            write_file(path, ids, states_of(checkpoint(), ids, LAYERS))
            kept.append(path)
        if trick == "link":
            (shared / name).symlink_to(outside / name)
            (shared / f"{name}.lock").touch()
        if trick == "linked lock":
            (shared / f"{name}.lock").symlink_to(outside / f"{name}.lock")
        named = {"elsewhere": outside / name, "dots": shared / "../outside" / name, "the user's": kept[-1]}
        if trick != "none":
            response["kv_transfer_params"] = {"hidden_states_path": str(named.get(trick, shared / name))}

    shared, outside, kept = tmp_path / "shared", tmp_path / "outside", []
    outside.mkdir()
    messages = {"link": "is a link", "linked lock": "Cannot open", "the user's": "left alone", "none": "wrote no"}
    with extracting(checkpoint(), shared, LAYERS) as server:
        server.decorate = decorate
        with pytest.raises(jspec.JspecError, match=messages.get(trick, "which is not in")):
            next(source_of(server.url, folder=str(shared)).read(SAMPLES[:1], TAPS))
    assert kept and all(path.exists() for path in kept)


def replay(hidden_states, settings=GREEDY, **options):
    decoder = decoder_for("eagle").replace(target=jspec.load_target(checkpoint(), layers=False))
    results = jspec.evaluate(
        decoder, PROMPTS, settings, CONFIG, replay=True, diagnose="off", hidden_states=hidden_states, **options
    )
    assert (decoder.target._model is None) == (hidden_states is not None)
    return results


def test_replay_gives_the_rounds_of_a_local_run_from_every_source(tmp_path):
    local = replay(None)
    stored = write_stored(checkpoint(), tmp_path / "s", [s.prompt_ids + s.token_ids for s in local.samples], range(4))
    assert local.acceptance_length > 1 and replay(str(stored)).samples == local.samples
    assert replay("transformers", out=tmp_path / "out").samples == local.samples
    with pytest.raises(jspec.JspecError, match="hidden_states"):
        replay(str(stored), out=tmp_path / "out")
    with extracting(checkpoint(), tmp_path / "shared", range(4)) as server:
        served = HiddenStatesConfig(server.url, str(tmp_path / "shared"))
        assert replay(served).samples == local.samples
    assert {(one["presence_penalty"], one["repetition_penalty"]) for one in server.applied} == {(0, 1)}
    with pytest.raises(jspec.JspecError, match="not the key itself"):  # Results store their options.
        HiddenStatesConfig(server.url, "shared", hidden_states_key="sk-pasted")
    assert replay(served).manifest["hidden_states"]["source"] == "vllm"  # A finished recording needs no server.


def test_replay_refuses_replies_that_are_not_greedy(tmp_path):
    with pytest.raises(jspec.JspecError, match="replies are greedy"):
        replay("transformers", replace(GREEDY, temperature=1.0))
    with_new_field = make_dataclass("Later", [("max_uses", int, None)], bases=(jspec.Settings,), frozen=True)
    with pytest.raises(jspec.JspecError, match="Leave out max_uses"):
        replay("transformers", with_new_field(max_uses=2))
    asked = [tiny_target().tokenizer.encode_chat(prompt.turns[0]) for prompt in PROMPTS]
    write_stored(checkpoint(), tmp_path, [ids + SAMPLES[-1][1:] for ids in asked], range(4))
    with pytest.raises(jspec.JspecError, match="are not the likeliest"):
        replay(str(tmp_path))


def test_bench_measures_a_head_for_a_family_that_jspec_lacks(tmp_path):
    model = nemotron_checkpoint()
    jspec.save_head(random_head(jspec.load_target(model, layers=False)), tmp_path / "head")
    (tmp_path / "p.txt").write_text("a big cab\nlemon\nhi\np")
    line = f"bench --target {model} --draft {tmp_path}/head --prompts {tmp_path}/p.txt --max-new-tokens 16 --replay"
    assert main(f"{line} --prefill-chunk 8 --hidden-states transformers --out {tmp_path}/out".split()) == 0
    for sample in jspec.Results.load(tmp_path / "out").samples:
        assert sample.token_ids == greedy_reply(model, sample.prompt_ids, 16)
    assert main(f"bench --repeat {tmp_path}/out --out {tmp_path}/again".split()) == 0
    assert main(f"{line} --out {tmp_path}/local".split()) == 2
