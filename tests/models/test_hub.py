"""The Hugging Face client, against a Hub that this test serves."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

import jspec
from jspec.models import hub as module
from tests.support.models import checkpoint

COMMIT, NAME = "a" * 40, "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`fail` maps part of a path to the status that answers it."""
    files = {path.name: path.read_bytes() for path in checkpoint(shard_size="20KB").iterdir()} | {"extra.json": b"{}"}
    state = SimpleNamespace(fail={}, asked=[], cache=tmp_path / "hub")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            status, code = next((value for part, value in state.fail.items() if part in self.path), (200, ""))
            listing = [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in files.items()
            ]
            about = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(listing if "/tree/" in self.path else about).encode()
            body = files.get(self.path.rpartition("/")[2], body) if status == 200 else b""
            self.send_response(status)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            for name, value in (headers | {"X-Error-Code": code}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        for name in ("snapshot_download", "model_info", "list_repo_tree"):
            monkeypatch.setattr(huggingface_hub, name, getattr(api, name))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(state.cache))
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield state
        server.shutdown()


def test_weights_come_from_the_commit_that_the_config_came_from(hub, capsys):
    assert jspec.load_target(f"{NAME}@v2").origin.revision == COMMIT and "Warning" not in capsys.readouterr().err
    assert {path.split("/")[4] for path in hub.asked if path.endswith(".safetensors")} == {COMMIT}


def test_the_default_target_is_pinned(hub):
    hub.fail = {"/": (404, "RevisionNotFound")}
    with pytest.raises(jspec.JspecError, match="no revision '12fd25f77366fa6b3b4b768ec3050bf629380bac'"):
        jspec.load_target()


@pytest.mark.parametrize("failing", ["/", "/tree/"])
def test_a_cached_model_loads_when_the_hub_fails_and_says_so(hub, failing, capsys):
    jspec.load_target(NAME)
    next(hub.cache.rglob("extra.json")).unlink()  # transformers would not have fetched it.
    shutil.rmtree(next(hub.cache.glob("models--*")) / "trees", ignore_errors=True)
    hub.fail = {failing: (503, "")}
    assert jspec.load_target(NAME).origin.revision == COMMIT and "cached commit" in capsys.readouterr().err


def test_a_recording_spares_a_new_machine_the_layers(hub, tmp_path, monkeypatch):
    def replay():
        decoder = jspec.build_decoder(jspec.load_target(NAME, layers=False), "ngram")
        return jspec.evaluate(decoder, ["hi"], jspec.Settings(max_new_tokens=8), replay=True, recordings=tmp_path / "r")

    first = replay()
    all_shards = len(list(hub.cache.rglob("*.safetensors")))
    shutil.rmtree(hub.cache)
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path / "new"))
    second = replay()
    assert (second.samples, second.manifest["target"]) == (first.samples, first.manifest["target"])
    assert len(list(hub.cache.rglob("*.safetensors"))) < all_shards


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        ({"/": (403, "GatedRepo")}, "gated. Accept its terms"),
        ({"/": (404, "RepoNotFound")}, "neither a folder nor a model"),
        ({"/": (503, "")}, r"could not be fetched from the Hub \(.*503"),
        ({"-of-0": (429, "")}, r"could not be fetched from the Hub \(.*429"),
    ],
)
def test_failures_name_their_cause(hub, fail, message):
    hub.fail = fail
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_target(NAME)


def test_a_broken_transfer_is_an_error_without_a_traceback(hub, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("peer closed connection")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", broken)
    with pytest.raises(jspec.JspecError, match="peer closed connection"):
        module.fetch(NAME, module.SMALL_FILES)
