"""`jspec bench --endpoint`, against stand-ins that count a simulated drafter's rounds as each server's source does."""

import contextlib
import itertools
import json
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import pytest

import jspec
from jspec.cli import main
from jspec.servers.acceptance import rounds_of
from jspec.servers.connect import SERVERS
from jspec.servers.probes import PROBES, change_between
from jspec.workflows.served import evaluate_server
from tests.support.models import checkpoint
from tests.support.servers import KINDS, serving

DEPTH, LIMIT = 3, 12
TEXTS = ["", *("pocabdeghijkmn"[start : start + size] for start in (0, 2) for size in range(1, 13))]
PROMPTS = [jspec.Prompt(id, (text or "a",)) for id, text in enumerate(TEXTS)] + [jspec.Prompt("two", ("abc", "defg"))]
SETTINGS = jspec.Settings(max_new_tokens=LIMIT)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its folder has no weights."""
    folder = tmp_path_factory.mktemp("target") / "tiny"
    shutil.copytree(checkpoint(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return jspec.load_target(folder, layers=False)


def guessed(target, ids):
    """How many of these tokens the drafter gets right. It also guesses whatever would follow the reply."""
    wrong = target.tokenizer.encode_piece("ch")
    return next((index for index, token in enumerate(ids[:DEPTH]) if token in wrong), DEPTH)


def true_rounds(target, ids):
    rounds = []
    while rest := ids[1 + sum(rounds) :]:
        rounds.append(min(1 + guessed(target, rest), len(rest)))
    return rounds


def speculate(server, target, detailed=True, most=DEPTH):
    def add_counts(body, ids, response):
        accepted, drafted, at = [], 0, 1
        while rest := ids[at:]:
            count = min(guessed(target, rest), most)
            if server.kind == "llama.cpp":  # It drafts less near the limit, and accepts an end token only as the last.
                drafted += (size := min(DEPTH, body["n_predict"] - at - 1))
                count = min(count, size, len(rest) - (len(rest) < size))
            accepted.append(count)
            at += count + 1
        if server.kind == "vllm":
            counts = {"num_spec_steps": len(accepted), "num_accepted_draft_tokens": sum(accepted)}
            counts |= {"num_spec_tokens": DEPTH, "per_step_accepted": accepted if detailed and accepted else None}
            response["metrics"] = {"speculative_decoding": counts}
        elif server.kind == "llama.cpp":
            response["generation_settings"]["speculative.types"] = "none,draft-eagle3"
            response["timings"] |= {"draft_n": drafted, "draft_n_accepted": sum(accepted)} if drafted else {}
            response["tokens_cached"] = len(body["prompt"]) + at - 1
        elif accepted and body.get("return_spec_tokens_details"):
            counts = {"spec_verify_ct": len(accepted), "spec_num_correct_drafts": sum(accepted)}
            response["sglext"] = {"spec_tokens_details": counts | {"spec_num_proposed_drafts": 7 * len(accepted)}}

    server.decorate = add_counts


@contextlib.contextmanager
def speculating(kind, target, detailed=True):
    with serving(kind, target) as server:
        speculate(server, target, detailed)
        yield server


@pytest.mark.parametrize(
    ("kind", "detailed"), [("vllm", True), ("vllm", False), ("sglang", False), ("llama.cpp", False)]
)
def test_each_servers_counts_become_jspecs_rounds(kind, detailed, target, tmp_path):
    with speculating(kind, target, detailed) as server:
        results = evaluate_server(server.url, target, PROMPTS, SETTINGS, out=tmp_path)
    expected = [true_rounds(target, sample.token_ids) for sample in results.samples]
    assert {sample.finish_reason for sample in results.samples} == {"stop", "length"}
    assert [row["rounds"] for row in results.rows()] == list(map(len, expected))
    assert results.acceptance_length == sum(map(sum, expected)) / sum(map(len, expected))
    assert [sample.rounds for sample in results.samples] == (expected if detailed else [[]] * len(expected))
    assert (results.summary["by_depth"] is not None) == detailed
    first, second = results.samples[-2:]
    assert (first.text, second.text) == ("cba", "gfed") and second.prompt_ids[
        : len(first.prompt_ids)
    ] == first.prompt_ids
    assert not detailed or "".join(second.pieces()) == "gfed"
    assert results.manifest["tree"] == {"vllm": {"depth": 3}, "sglang": {"nodes": 8}, "llama.cpp": {"width": 1}}[kind]
    assert jspec.Results.load(tmp_path).samples == results.samples


def test_passes_with_no_draft_are_rounds_too():
    counts = {"num_spec_steps": 2, "num_accepted_draft_tokens": 3, "per_step_accepted": [1, 2]}
    rounds = rounds_of("vllm", {"metrics": {"speculative_decoding": counts}}, 10)
    assert (rounds.count, rounds.lengths) == (6, None)
    with pytest.raises(jspec.JspecError, match="do not add up"):
        rounds_of("vllm", {"metrics": {"speculative_decoding": counts}}, 2)
    with pytest.raises(jspec.JspecError, match="cannot read"):
        rounds_of("vllm", {"metrics": {"speculative_decoding": {"steps": 2}}}, 10)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("end", ["d", ""])
def test_a_reply_that_ends_by_other_tokens_than_the_servers_has_its_own_rounds(kind, end, target):
    """With "d" llama-server runs on. With no end token every server stops early, and goes on from a prefill."""
    settings = jspec.Settings(max_new_tokens=7, end_tokens=target.tokenizer.encode_piece(end) if end else ())
    with speculating(kind, target) as server:
        results = evaluate_server(server.url, target, ["abdefg" if end else "abde"], settings)
    (row,), (sample,) = results.rows(), results.samples
    assert (len(sample.token_ids), row["rounds"]) == ((4, 1) if end else (7, 3))


@pytest.mark.parametrize(
    ("kind", "way_out"),
    [
        ("vllm", "--per-request-spec-decode-metrics"),
        ("sglang", "--speculative-algorithm"),
        ("llama.cpp", "--spec-type"),
        ("openai", "not vLLM, SGLang or llama-server"),
    ],
)
def test_a_server_that_reports_no_acceptance_is_refused_with_its_flag(kind, way_out, target, tmp_path):
    with serving(kind, target) as server, pytest.raises(jspec.JspecError, match=way_out):
        evaluate_server(server.url, target, ["abcdef"], SETTINGS, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_folder_takes_no_sample_from_another_head_or_model(kind, is_finished, target, tmp_path):
    prompts = ["abdefgijk"[start:end] for start in range(3) for end in (7, 8, 9)]

    def run():
        endpoint = jspec.Endpoint(server.url, retries=0, concurrency=1)
        return evaluate_server(endpoint, target, prompts, SETTINGS, out=tmp_path)

    with speculating(kind, target) as server:
        server.faults, own = [] if is_finished else [None] * (PROBES + 2) + [503] * 2, server.next_token
        with contextlib.nullcontext() if is_finished else pytest.raises(jspec.JspecError, match="status 503"):
            run()
        stored = {path: path.read_bytes() for path in tmp_path.iterdir()}
        speculate(server, target, most=1)
        with pytest.raises(jspec.JspecError, match="another head, tree or way to count: 8 of 8"):
            run()
        speculate(server, target)
        server.next_token = lambda ids: ids[-4]
        with pytest.raises(jspec.JspecError, match="another model or precision: 8 of 8"):
            run()
        assert stored == {path: path.read_bytes() for path in tmp_path.iterdir()}
        server.next_token = own
        assert all(sample.ok for sample in run().samples)


def test_a_few_probes_may_differ_by_rounding():
    same, tokens, rounds = ({"tokens": one, "rounds": other} for one, other in ("aa", "bb", "ab"))
    assert change_between([same] * 8, [tokens] * 4 + [rounds] + [same] * 3) is None
    assert change_between([same] * 8, [None] * 7 + [same]) is None
    assert "another head" in change_between([same] * 8, [rounds] * 3 + [same] * 5)


def test_a_server_that_passes_its_limit_is_not_asked_for_ever(target):
    def one_more(body, ids, response):
        response["tokens"] = ids + ids[-1:] * (len(body["prompt"]) > 8)
        response["timings"] |= {"draft_n": 0}
        response["tokens_cached"] = 0

    with serving("llama.cpp", target) as server:
        server.decorate = one_more
        short, long = evaluate_server(server.url, target, ["ab", "abdefgijk"], jspec.Settings(max_new_tokens=4)).samples
    assert short.ok and "more than the 4 tokens" in long.error


def test_a_reply_that_changes_when_it_is_asked_for_again_is_not_kept(target):
    settings = jspec.Settings(max_new_tokens=7, end_tokens=target.tokenizer.encode_piece("d"))
    with speculating("llama.cpp", target) as server:
        own, endpoint = server.next_token, jspec.Endpoint(server.url, concurrency=1)
        server.next_token = lambda ids: ids[2] if server.requests[-1]["n_predict"] == 4 else own(ids)
        kept, changed = evaluate_server(endpoint, target, ["de", "abdefg"], settings).samples
    assert kept.ok and "other tokens when it was asked again" in changed.error


def test_the_server_of_an_openvino_export_gets_one_request_at_a_time(target, monkeypatch):
    monkeypatch.setitem(SERVERS, "vllm", SERVERS["openvino"])
    with speculating("vllm", target) as server:
        assert evaluate_server(server.url, target, PROMPTS[:8], SETTINGS).server["kind"] == "openvino"
    assert server.most_active == 1


def bench(server, flags=""):
    return main(f"bench --endpoint {server.url} --target {server.model} --out out --prompts p.jsonl {flags}".split())


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"turns": ["abcdefg"[:size], "ab"], "answer": "ba" if size < 4 else "x"} for size in range(2, 6)]
    Path("p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.usefixtures("in_a_folder")
@pytest.mark.parametrize(
    "flags",
    ["--depth 4", "--drafter ngram", "--dtype float32", "--batch-size 2", "--replay", "--trace 1", "--likelihood",
     "--stop a", "--logprobs", "--truncate", "--profile p"],
)  # fmt: skip
def test_an_option_that_a_server_cannot_obey_is_refused(flags, target, capsys):
    with speculating("vllm", target) as server:
        assert bench(server, flags) == 2 and flags.split()[0].lstrip("-") in capsys.readouterr().err
    assert not server.requests


def test_a_setting_that_is_added_later_is_refused_until_a_server_obeys_it(target):
    with_new_field = make_dataclass("Later", [("max_uses", int, None)], bases=(jspec.Settings,), frozen=True)
    with speculating("vllm", target) as server, pytest.raises(jspec.JspecError, match="max_uses cannot be used"):
        jspec.evaluate_server(server.url, target, ["a"], with_new_field(max_uses=2))
    assert not server.requests


@pytest.mark.usefixtures("in_a_folder")
def test_a_run_goes_on_at_another_address_and_stores_no_address_or_key(target, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-key")
    flags = "--max-new-tokens 8 --concurrency 1 --retries 0 --scorer exact --temperature 0.7 --seed 3"
    with speculating("vllm", target) as first:
        first.faults = [None] * 7 + [503] * 9  # Four probes and three samples, and then it is down.
        assert bench(first, flags) == 2 and "goes on from what is stored" in capsys.readouterr().err
    with speculating("vllm", target) as second:
        second.faults = [None] * 5 + [400]
        assert bench(second, flags) == 0 and jspec.Results.load("out").summary["errors"] == 2
        assert len(second.requests) == 4 + 4
        assert bench(second, flags) == 0 and len(second.requests) == 8 + 4 + 2
        assert bench(second, flags) == 0 and "already finished" in capsys.readouterr().err
        assert bench(second, flags.replace("seed 3", "seed 4")) == 2 and "seed was 3" in capsys.readouterr().err
    summary = jspec.Results.load("out").summary
    assert (summary["samples"], summary["errors"], summary["score"]) == (8, 0, 0.5)
    sampled = [body for body in itertools.chain(first.requests, second.requests) if body["temperature"] == 0.7]
    assert len({body["seed"] for body in sampled}) == 8
    stored = "".join(path.read_text() for path in Path("out").iterdir())
    assert "secret-key" not in stored and "127.0.0.1" not in stored
    with speculating("sglang", target) as other:
        assert bench(other, flags) == 2 and "server.kind was 'vllm'" in capsys.readouterr().err
    assert main(["bench", "--repeat", "out", "--out", "again"]) == 2 and "--endpoint" in capsys.readouterr().err
