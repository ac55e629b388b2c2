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
from jspec.cli import main
from jspec.models import hub as module
from jspec.models.weights import weights_digest
from tests.support.decoding import greedy
from tests.support.models import checkpoint, random_head, tiny_target

COMMIT, NAME = "a" * 40, "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`fail` maps part of a path to the status that answers it."""
    files = {path.name: path.read_bytes() for path in checkpoint(shard_size="20KB").iterdir()}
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
        monkeypatch.setattr(huggingface_hub, "snapshot_download", api.snapshot_download)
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
    with pytest.raises(jspec.JspecError, match="12fd25f77366fa6b3b4b768ec3050bf629380bac"):
        jspec.load_target()


@pytest.mark.parametrize("failing", ["/", "/tree/"])
def test_a_cached_model_loads_when_the_hub_fails(hub, failing):
    jspec.load_target(NAME)
    hub.fail = {failing: (503, "")}
    assert jspec.load_target(NAME).origin.revision == COMMIT


def replay(target, recordings):
    decoder = jspec.build_decoder(target)
    return jspec.evaluate(decoder, ["hi"], jspec.Settings(max_new_tokens=8), replay=True, recordings=recordings)


@pytest.mark.usefixtures("one_batch_size")
@pytest.mark.parametrize("layers", [True, False])
def test_a_recording_spares_a_new_machine_the_layers(hub, layers, tmp_path, monkeypatch):
    first = replay(jspec.load_target(NAME, layers=layers), tmp_path / "r")
    all_shards = len(list(hub.cache.rglob("*.safetensors")))
    shutil.rmtree(hub.cache)
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path / "new"))
    second = replay(jspec.load_target(NAME, layers=False), tmp_path / "r")
    assert (second.samples, second.manifest["target"]) == (first.samples, first.manifest["target"])
    assert len(list(hub.cache.rglob("*.safetensors"))) < all_shards


@pytest.mark.usefixtures("one_batch_size")
@pytest.mark.parametrize("layers", [True, False])
def test_weights_that_were_changed_in_memory_never_pass_for_the_commits(hub, layers, tmp_path, monkeypatch):
    changed = jspec.load_target(NAME, layers=layers)
    (changed.layers[0].self_attn.o_proj if layers else changed.embed_tokens).weight[...] *= -3
    of_changed = replay(changed, tmp_path / "r")
    assert of_changed.manifest["target"]["weights"] == weights_digest(changed.load())
    on_this_machine = replay(jspec.load_target(NAME, layers=False), tmp_path / "r")
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path / "new"))
    for results in (on_this_machine, replay(jspec.load_target(NAME, layers=False), tmp_path / "r")):
        assert results.manifest["target"]["weights"] == weights_digest(tiny_target())
        (sample,) = results.samples
        assert sample.token_ids == greedy(sample.prompt_ids)[: len(sample.token_ids)] != of_changed.samples[0].token_ids


def test_a_checkpoint_has_its_models_identity_even_once_a_layer_is_changed(hub):
    opened = jspec.load_target(NAME, layers=False)
    assert len(opened.layers) == 3 and not list(hub.cache.rglob("*.safetensors"))
    stock = opened.identity()
    assert stock == jspec.load_target(NAME).identity()
    opened.layers[0].self_attn.o_proj.weight[...] *= 2
    assert opened.identity() == opened.load().identity() != stock


def test_a_download_asks_the_hub_for_nothing_twice(hub):
    module.fetch(NAME, module.SMALL_FILES)
    listings = [path.partition("?")[0] for path in hub.asked if path.startswith("/api/")]
    assert listings and len(listings) == len(set(listings)) <= 2


def test_export_and_check_take_the_commit_that_the_head_was_made_for(hub, tmp_path, capsys):
    jspec.save_head(random_head(jspec.load_target(f"{NAME}@main")), tmp_path / "head")
    hub.fail = {"/main": (404, "RevisionNotFound")}
    assert main(f"export {tmp_path}/head --format speculators --out {tmp_path}/out".split()) == 0
    card = (tmp_path / "out/README.md").read_text()
    assert f"base_model: {NAME}\n" in card and f"`{NAME}`" in card and COMMIT in card
    assert main(["check", str(tmp_path / "out")]) == 0 and f"target: {NAME}@{COMMIT}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        ({"/": (403, "GatedRepo")}, "GatedRepo.*accept its terms"),
        ({"/": (404, "RepoNotFound")}, "not a folder.*RepositoryNotFound"),
        ({"/": (503, "")}, r"could not be fetched from the Hugging Face Hub \(.*503"),
        ({"-of-0": (429, "")}, r"could not be fetched from the Hugging Face Hub \(.*429"),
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
