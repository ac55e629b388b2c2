"""A corpus from a stand-in server on this machine, which also fails, stalls and truncates."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import jspec
from jspec.cli import main
from jspec.corpus.inspection import marked
from jspec.servers import client
from tests.support.models import TEMPLATE, checkpoint
from tests.support.training import rows_of

KEY, PROMPTS = "sk-never-stored", [f"a {letter}" for letter in "bcdefghijklm"]


class Handler(BaseHTTPRequestHandler):
    """It answers with the last message backwards. `server.faults` says what goes otherwise for the next requests."""

    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": "tiny"}]}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            fault = server.faults.pop(0) if server.faults else None
            server.requests.append(body)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(0.02)
        with server.lock:
            server.active -= 1
        text = body["messages"][-1]["content"][::-1] if "messages" in body else "hi"
        reason = fault if fault in ("abort", "length") else "stop"
        choice = {"message": {"content": text}, "text": text, "finish_reason": reason}
        reply = json.dumps({"choices": [choice | fault if isinstance(fault, dict) else choice]})
        if self.headers["authorization"] != f"Bearer {KEY}":
            self.send(401, "{}")
        elif isinstance(fault, int):
            self.send(fault, json.dumps({"error": f"no, {KEY}"}))
        elif fault == "stall":
            time.sleep(3)
        else:
            self.send(200, reply[:30] if fault in ("cut", "half") else reply, len(reply) if fault == "cut" else None)

    def send(self, status, text, length=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(length or len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(client, "_FIRST_WAIT", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(faults=[], requests=[], active=0, most_active=0, lock=threading.Lock())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def build(server, target, out=None, prompts=PROMPTS, **options):
    return jspec.build_corpus(target, None, prompts, out=out, endpoint=jspec.Endpoint(server.url, **options))


def test_faults_change_nothing_and_concurrency_is_bounded(server, target):
    clean = build(server, target, concurrency=3)
    texts = {marked(sample, target.tokenizer) for sample in clean}
    assert (
        texts == {f"<s><user>{text}<end><bot>⟦{text[::-1]}<end>⟧" for text in PROMPTS} and 1 < server.most_active <= 3
    )
    server.faults = [500, 429, "stall", "cut", "half", "abort", 503]
    assert rows_of(build(server, target, concurrency=3, timeout=1)) == rows_of(clean) and not server.faults


def test_a_server_that_stays_down_loses_nothing_and_the_key_is_never_stored(server, target, tmp_path, capsys):
    server.faults = [None] * 5 + [500] * 4
    with pytest.raises(jspec.JspecError, match="failed 3 times in a row") as failure:
        build(server, target, tmp_path, concurrency=1, retries=2)
    server.requests.clear()
    resumed = build(server, target, tmp_path)
    assert len(server.requests) == len(PROMPTS) - 5 and rows_of(resumed) == rows_of(build(server, target))
    server.faults = [400, "length", "abort", "abort"]  # The last two are one row's, while the server is well.
    assert len(build(server, target, tmp_path.with_name("second"), concurrency=1, retries=1)) == len(PROMPTS) - 2
    said = capsys.readouterr().err
    assert "2 replies left out: the request failed" in said and "1 replies cut at max_length" in said
    files = [*tmp_path.iterdir(), *tmp_path.with_name("second").iterdir()]
    assert KEY not in f"{said}{failure.value}" and not any(KEY.encode() in file.read_bytes() for file in files)


def test_the_command_passes_on_its_options_and_names_a_missing_key(server, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.jsonl").write_text('{"turns": ["ab", "cd"]}\n{"prompt_ids": [6, 7]}')
    line = f"corpus --target {checkpoint()} --prompts {tmp_path}/a.jsonl --endpoint {server.url}/v1 --system be"
    assert main(f"{line} --top-k 5 --temperature 0.5 --out {tmp_path}/a".split()) == 0
    assert all((body["top_k"], body["temperature"], body["model"]) == (5, 0.5, "tiny") for body in server.requests)
    assert [one["content"] for one in server.requests[-1]["messages"]] == ["be", "ab", "ba", "cd"]
    assert [body["prompt"] for body in server.requests if "prompt" in body] == [[6, 7]]
    monkeypatch.delenv("OPENAI_API_KEY")
    assert main(f"{line} --out {tmp_path}/b".split()) == 2 and "Set OPENAI_API_KEY" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("choice", "supervised", "shown_later"),
    [
        ({"message": {"content": "ab"}, "stop_reason": "<user>"}, "ab<user>", "ab"),
        ({"message": {"content": "ab<user>cd"}}, "ab<user>", "ab"),  # The server did not stop there.
        ({"message": {"content": "ab"}, "matched_stop": 4}, "ab<system>", "ab"),
    ],
)
def test_a_special_token_stops_a_servers_reply(choice, supervised, shown_later, server, target):
    server.faults, config = [choice], jspec.CorpusConfig(stop="<user>")
    corpus = jspec.build_corpus(target, None, [{"turns": ["a", "b"]}], config, endpoint=jspec.Endpoint(server.url))
    assert marked(corpus[0], target.tokenizer) == f"<s><user>a<end><bot>⟦{supervised}⟧"
    first, second = server.requests
    assert (first["stop"], first["skip_special_tokens"]) == (["<user>"], False)
    assert second["messages"][1] == {"role": "assistant", "content": shown_later}


@pytest.mark.parametrize(
    "said", [{"content": "<system>hm<user>ab"}, {"content": "ab", "reasoning_content": "hm"}], ids=["raw", "parsed"]
)
def test_a_servers_reasoning_is_trained_on_and_told_from_its_answer(said, server, tmp_path):
    thought = "{% if m.reasoning_content and loop.last %}<system>{{ m.reasoning_content }}<user>{% endif %}"
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}"))
    target = jspec.load_target(checkpoint(), chat_template=str(tmp_path / "chat.jinja"), layers=False)
    server.faults = [{"message": said}]
    assert [marked(one, target.tokenizer) for one in build(server, target, prompts=[{"turns": ["a", "b"]}])] == [
        "<s><user>a<end><bot>⟦<system>hm<user>ab<end>⟧",
        "<s><user>a<end><bot>ab<end><user>b<end><bot>⟦b<end>⟧",
    ]
    assert server.requests[1]["messages"][1]["content"] == "ab"
