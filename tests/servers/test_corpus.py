"""A corpus from stand-ins for each kind of server, which also fail, stall and run other models."""

import base64
import contextlib
import dataclasses
import json
import shutil
import time
from urllib.parse import quote

import pytest

import jspec
from jspec.cli import main
from jspec.corpus.inspection import marked
from jspec.data import corpus_folder
from jspec.data.shard import Shard
from jspec.models.tokenizer import Tokenizer
from jspec.servers import client
from jspec.servers.connect import connect
from tests.support.models import LETTERS, TEMPLATE, checkpoint, write_tokenizer
from tests.support.servers import KINDS, serving
from tests.support.training import rows_of

KEY, PROMPTS = "sk-never/stored", [f"a {letter}" for letter in "bcdefghijklm"]
every_kind = pytest.mark.parametrize("server", [*KINDS, "openai"], indirect=True)
with_ids = pytest.mark.parametrize("server", KINDS, indirect=True)
plain = pytest.mark.parametrize("server", ["openai"], indirect=True)


@pytest.fixture
def server(request, target, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(client, "_FIRST_WAIT", 0.01)
    with serving(getattr(request, "param", "vllm"), target) as server:
        server.authorization = f"Bearer {KEY}"
        yield server


def build(server, target, out=None, prompts=PROMPTS, config=None, shard=(0, 1), **options):
    endpoint = jspec.Endpoint(**{"url": server.url} | options)
    return jspec.build_corpus(target, None, prompts, config, out=out, shard=shard, endpoint=endpoint)


def reply_to(prompt, server, target, **config):
    (sample,) = build(server, target, prompts=[prompt], config=jspec.CorpusConfig(**config))
    return marked(sample, target.tokenizer).partition("<bot>")[2]


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


@every_kind
def test_faults_change_nothing_and_concurrency_is_bounded(server, target):
    clean = build(server, target, concurrency=3)
    texts = {marked(sample, target.tokenizer) for sample in clean}
    assert texts == {f"<s><user>{text}<end><bot>⟦{text[::-1]}<end>⟧" for text in PROMPTS}
    assert 1 < server.most_active <= 3
    server.faults = [500, 429, "stall", "cut", "half", "abort", 503]
    assert rows_of(build(server, target, concurrency=3, timeout=0.5)) == rows_of(clean) and not server.faults


@with_ids
def test_the_servers_own_ids_are_kept_and_it_is_given_jspecs_prompt(server, tmp_path):
    """Text would lose the special token, and messages would go through the server's template, or need a tool parser."""
    (tmp_path / "chat.jinja").write_text("{{ tools[0].function.name if tools }}" + TEMPLATE)
    target = jspec.load_target(checkpoint(), chat_template=str(tmp_path / "chat.jinja"), layers=False)
    (sample,) = build(server, target, prompts=[{"prompt": "a<system>b", "tools": [{"name": "f"}]}])
    assert marked(sample, target.tokenizer) == "f<s><user>a<system>b<end><bot>⟦b<system>a<end>⟧"
    assert [body["prompt"] for body in server.requests] == [sample.token_ids[: sample.spans[0][0]].tolist()]


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llama.cpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        ("openai", {}),
    ],
    indirect=["server"],
)
def test_no_default_of_the_servers_changes_the_distribution(server, target, expected):
    reply_to("ab", server, target, temperature=0.7)
    expected |= {"temperature": 0.7, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert server.applied[0].items() >= expected.items() and 0 <= server.applied[0]["seed"] < 2**31


@every_kind
def test_a_setting_goes_under_the_servers_own_name_or_is_refused(server, target):
    def applied(**config):
        reply_to("ab", server, target, temperature=1, top_p=0.5, max_new_tokens=40, **config)
        return server.applied[-1]

    if server.kind in ("sglang", "openai"):
        with pytest.raises(jspec.JspecError, match=r"repetition.penalty"):
            applied(repetition_penalty=2)
    elif server.kind == "vllm":
        assert applied(repetition_penalty=2)["repetition_penalty"] == 2
    else:
        found = applied(repetition_penalty=2)
        assert (found["repeat_penalty"], found["repeat_last_n"]) == (2, len(server.requests[0]["prompt"]) + 40)
        assert found["samplers"] == ["penalties", "temperature", "top_k", "top_p"]
    if server.kind == "openai":
        for name, value in (("top_k", 5), ("end_tokens", (6,))):
            with pytest.raises(jspec.JspecError, match=f"OpenAI's API has no {name}"):
                applied(**{name: value})
    else:
        assert applied(top_k=5).items() >= {"top_k": 5, "top_p": 0.5}.items()


@with_ids
def test_end_tokens_take_the_place_of_the_servers(server, target):
    ends = target.tokenizer.encode_piece("c")
    assert reply_to("abcde", server, target, end_tokens=ends) == "⟦edc⟧"
    assert reply_to("ab", server, target, end_tokens=ends, max_new_tokens=5) == "⟦ba<end><end><end>⟧"


@every_kind
def test_a_stop_string_is_kept_and_no_end_token_follows_it(server, target):
    assert reply_to("abcde", server, target, stop="cb") == "⟦edcb⟧"


@with_ids
def test_a_special_token_stops_a_reply_and_a_later_turn_shows_what_came_before(server, target):
    corpus = build(
        server, target, prompts=[{"turns": ["c<system>ba", "d"]}], config=jspec.CorpusConfig(stop="<system>")
    )
    assert [marked(one, target.tokenizer).partition("<bot>")[2] for one in corpus] == [
        "⟦ab<system>⟧",
        "ab<end><user>d<end><bot>⟦d<end>⟧",
    ]


@with_ids
@pytest.mark.parametrize("parts", [1, 2])
def test_rows_that_a_short_context_failed_are_written_by_the_next_run(server, parts, target, tmp_path, capsys):
    prompts = [*PROMPTS[:4], "lemon pancake", {"turns": ["a", "big lemon"]}]
    config, context = jspec.CorpusConfig(max_new_tokens=14), server.context
    clean = build(server, target, None, prompts, config)

    def run():
        server.requests.clear()
        return [build(server, target, tmp_path, prompts, config, (part, parts)) for part in range(parts)][-1]

    server.context = 22
    assert len(run()) == len(run()) == 4 and "context is 22 tokens" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path)]) == 0 and " 2 rows left for a later run" in capsys.readouterr().out
    server.context = context
    assert rows_of(run()) == rows_of(clean) and len(server.requests) == 3
    assert "later run" not in capsys.readouterr().err and rows_of(run()) == rows_of(clean) and not server.requests


def test_failed_rows_are_found_in_an_unfinished_corpus_of_the_release(server, target, tmp_path):
    clean = build(server, target, tmp_path)
    header = json.loads((tmp_path / "corpus.json").read_text())
    (tmp_path / "corpus.json").write_text(json.dumps(header | {"format_version": 2}))
    kept, tally = [0, 1, 3, 5], {"replies left out: the request failed": [3, "row 2 (status 400)"]}
    shard = Shard.of([clean[index] for index in kept], kept, next=7, finished=False, tally=tally)
    shard.write(tmp_path / "part-0-of-1-00000.arrow")
    server.requests.clear()
    assert len(jspec.Corpus.load(tmp_path)) == 4
    resumed = build(server, target, tmp_path)
    assert rows_of(resumed) == rows_of(clean) and len(server.requests) == len(PROMPTS) - 4
    assert not corpus_folder.read_tally(resumed.samples.shards).counts


def test_rows_that_keep_failing_hold_up_no_others(server, target, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jspec.corpus.build._PATIENCE", 3)
    server.faults = [None, 400, 400, 400]
    with pytest.raises(jspec.JspecError, match=r"3 consecutive rows gave no sample(.|\n)*status 400"):
        build(server, target, tmp_path, concurrency=1)
    server.faults = [400, "abort", "abort", None, 400]  # The aborts are one row's, and then a test request succeeds.
    assert len(build(server, target, tmp_path, concurrency=1, retries=1)) == len(PROMPTS) - 3
    assert " 3 rows left for a later run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(500, "status 500"), ("stall", "silent for 0.3 seconds"), ("cut", "cut the connection"), ("half", "cut off")],
)
def test_a_server_that_keeps_failing_is_named_with_the_cause_and_loses_nothing(fault, cause, server, target, tmp_path):
    server.faults = [None] * 5 + [fault] * 3
    with pytest.raises(jspec.JspecError, match=f"at {server.url} failed 2 times in a row: .*{cause}"):
        build(server, target, tmp_path, concurrency=1, retries=1, timeout=0.3)
    server.requests.clear()
    resumed = build(server, target, tmp_path)
    assert len(server.requests) == len(PROMPTS) - 5 and rows_of(resumed) == rows_of(build(server, target))


def test_rows_that_finished_behind_a_slow_one_outlive_the_server(server, target, tmp_path):
    clean = build(server, target)
    first = clean[0].token_ids[: clean[0].spans[0][0]].tolist()

    def fail_last(body, ids, response):
        if body["prompt"] == first or server.faults:
            while len(server.requests) < len(PROMPTS) or server.active:
                time.sleep(0.01)
            time.sleep(0.3)
            server.faults.append(500)
            response.clear()

    server.requests.clear()
    server.decorate = fail_last
    with pytest.raises(jspec.JspecError, match="failed 1 time:"):
        build(server, target, tmp_path, retries=0)
    assert rows_of(jspec.Corpus.load(tmp_path)) == rows_of(clean[1:])
    server.decorate = lambda *_: None
    assert rows_of(build(server, target, tmp_path)) == rows_of(clean)


def test_a_server_that_is_gone_stops_new_work_but_not_the_use_of_finished_work(target, tmp_path, capsys):
    with serving("vllm", target) as server:
        server.faults = [400]
        assert len(build(server, target, tmp_path)) == len(PROMPTS) - 1
    assert len(build(server, target, tmp_path, retries=0)) == len(PROMPTS) - 1
    assert "still left out" in capsys.readouterr().err
    with pytest.raises(jspec.JspecError, match=f"at {server.url} .*cannot be reached.*check that it is running"):
        build(server, target, retries=0)


@with_ids
def test_another_tokenizer_is_refused_before_anything_is_generated(server, target, tmp_path):
    write_tokenizer(tmp_path, LETTERS[::-1])
    server.tokenizer = Tokenizer.load(tmp_path, None, None, None)
    with pytest.raises(jspec.JspecError, match="The server's tokenizer is not that of"):
        build(server, target, model=server.model)
    assert not server.requests


@pytest.mark.parametrize("server", ["vllm", "sglang"], indirect=True)
@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("Qwen/Qwen3-8B-FP8", "same"),
        ("/models/qwen3-8b-Q4_K_M.gguf", "same"),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/0a1b", "same"),
        ("/models/target", "unknown"),
        ("Qwen/Qwen3-4B", "other"),
        ("/models/Qwen3-8B-Base", "other"),
        ("zai-org/GLM-4.5", "other"),
    ],
)
def test_a_name_tells_models_with_one_tokenizer_apart(source, verdict, server, target, capsys):
    origin = dataclasses.replace(target.origin, name="Qwen/Qwen3-8B", revision="0a1b")
    server.model, server.source = "alias", source
    refusal = pytest.raises(jspec.JspecError, match="say so with --endpoint-model alias")
    with refusal if verdict == "other" else contextlib.nullcontext():
        connect(jspec.Endpoint(server.url), origin)
    assert ("taken to be the same" in capsys.readouterr().err) == (verdict == "unknown")
    assert connect(jspec.Endpoint(server.url, "alias"), origin).kind == server.kind
    with pytest.raises(jspec.JspecError, match=r"has no model typo, but \['alias'\]"):
        connect(jspec.Endpoint(server.url, "typo"), origin)


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
def test_other_sizes_a_foreign_token_and_a_change_of_model_are_refused(server, target):
    server.hidden_size += 1
    with pytest.raises(jspec.JspecError, match="hidden size of 33"):
        build(server, target)
    server.hidden_size -= 1
    server.decorate = lambda body, ids, response: response.update(tokens=[target.vocab_size])
    with pytest.raises(jspec.JspecError, match="runs another model"):
        build(server, target)
    server.decorate = lambda body, ids, response: response.update(model="other.gguf")
    with pytest.raises(jspec.JspecError, match=r"now runs other\.gguf"):
        build(server, target)


@pytest.mark.parametrize("place", ["variable", "password", "query"])
def test_a_key_is_never_stored_or_printed(place, server, target, tmp_path, monkeypatch, capsys):
    """The stand-in's errors repeat the request's path and its header."""
    url, login = server.url, base64.b64encode(f"me:{KEY}".encode()).decode()
    if place != "variable":
        monkeypatch.delenv("OPENAI_API_KEY")
        url = url.replace("//", f"//me:{quote(KEY, '')}@") if place == "password" else f"{url}/v1?key={quote(KEY, '')}"
        server.authorization = f"Basic {login}" if place == "password" else None
    server.faults, said = [400], repr(jspec.Endpoint(url))
    assert len(build(server, target, tmp_path, url=url)) == len(PROMPTS) - 1
    for faults in ([404], [401], [500, 500], ["cut", "cut"]):
        server.faults = faults
        with pytest.raises(jspec.JspecError) as failure:
            build(server, target, prompts=["a"], url=url, retries=0)
        said += str(failure.value)
    said += capsys.readouterr().err
    assert "***" in said and server.url.encode() not in stored_bytes(tmp_path)
    assert not any(one in said or one.encode() in stored_bytes(tmp_path) for one in ("sk-never", login))


@pytest.mark.parametrize("url", ["localhost:8000", f"http://me:{KEY}@localhost", "http://", "http://localhost:port"])
def test_a_bad_address_is_refused_without_being_repeated(url):
    with pytest.raises(jspec.JspecError, match=r"^An endpoint must begin with http:// or https:// and a host, as in"):
        jspec.Endpoint(url)


@plain
def test_the_command_passes_on_its_options_and_names_a_missing_key(server, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.jsonl").write_text('{"turns": ["ab", "cd"]}\n{"prompt_ids": [6, 7]}')
    line = f"corpus --target {checkpoint()} --prompts {tmp_path}/a.jsonl --endpoint {server.url}/v1 --system be"
    assert main(f"{line} --endpoint-model tiny --top-p 0.9 --temperature 0.5 --out {tmp_path}/a".split()) == 0
    assert all((body["top_p"], body["temperature"], body["model"]) == (0.9, 0.5, "tiny") for body in server.requests)
    assert [one["content"] for one in server.requests[-1]["messages"]] == ["be", "ab", "ba", "cd"]
    assert [body["prompt"] for body in server.requests if "prompt" in body] == [[6, 7]]
    monkeypatch.delenv("OPENAI_API_KEY")
    assert main(f"{line} --out {tmp_path}/b".split()) == 2 and "Set OPENAI_API_KEY" in capsys.readouterr().err
    assert main(["corpus", "--retries", "2", "--out", "c"]) == 2 and "only with endpoint" in capsys.readouterr().err


@plain
def test_a_plain_server_is_sent_the_ids_of_a_template_that_it_lacks(server, tmp_path):
    (tmp_path / "chat.jinja").write_text("f" + TEMPLATE)
    target = jspec.load_target(checkpoint(), chat_template=str(tmp_path / "chat.jinja"), layers=False)
    assert reply_to("ab", server, target) == "⟦ba<end>⟧"
    assert server.requests[0]["prompt"] == target.tokenizer.encode_chat("ab")


@plain
@pytest.mark.parametrize(
    ("choice", "supervised"),
    [
        ({"message": {"content": "ab<user>cd"}}, "ab<user>"),
        ({"message": {"content": "ab"}, "matched_stop": 4}, "ab<system>"),
    ],
)
def test_a_special_token_stops_a_plain_servers_reply(choice, supervised, server, target):
    server.faults = [choice]
    corpus = build(server, target, prompts=[{"turns": ["a", "b"]}], config=jspec.CorpusConfig(stop="<user>"))
    assert marked(corpus[0], target.tokenizer) == f"<s><user>a<end><bot>⟦{supervised}⟧"
    first, second = server.requests
    assert first["skip_special_tokens"] is False and second["messages"][1] == {"role": "assistant", "content": "ab"}


@plain
@pytest.mark.parametrize(
    "said", [{"content": "<system>hm<user>ab"}, {"content": "ab", "reasoning_content": "hm"}], ids=["raw", "parsed"]
)
def test_a_servers_reasoning_is_trained_on_and_told_from_its_answer(said, server, tmp_path):
    thought = "{% if m.reasoning_content and loop.last %}<system>{{ m.reasoning_content }}<user>{% endif %}"
    folder = shutil.copytree(checkpoint(), tmp_path / "target")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}"))
    target = jspec.load_target(folder, layers=False)
    server.faults = [{"message": said}]
    assert [marked(one, target.tokenizer) for one in build(server, target, prompts=[{"turns": ["a", "b"]}])] == [
        "<s><user>a<end><bot>⟦<system>hm<user>ab<end>⟧",
        "<s><user>a<end><bot>ab<end><user>b<end><bot>⟦b<end>⟧",
    ]
    assert server.requests[1]["messages"][1]["content"] == "ab"
