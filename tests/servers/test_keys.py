"""Who is sent a key. Every server here, the proxy included, is a stand-in on loopback."""

import pytest

import jspec
from jspec.servers.client import Client
from tests.support.servers import serving

KEY = "sk-for+another"


@pytest.fixture
def server(target, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving("vllm", target) as server:
        yield server


def models(url, **options):
    return Client(jspec.Endpoint(url, retries=0, **options)).call("models", None, lambda found: found["data"])


def test_the_default_key_goes_only_to_a_plain_http_server_that_asks(server, monkeypatch):
    assert models(server.url) and server.keys == ["Bearer none"]
    server.authorization = f"Bearer {KEY}"
    assert models(server.url) and server.keys[1:] == ["Bearer none", f"Bearer {KEY}"]
    monkeypatch.setenv("MY_KEY", KEY)
    assert models(server.url, key_variable="MY_KEY") and server.keys[3:] == [f"Bearer {KEY}"]


def test_no_key_follows_a_redirect_or_goes_to_a_proxy(server, target, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serving("vllm", target) as other:
        monkeypatch.setenv("http_proxy", other.url)
        assert models(server.url, key_variable="MY_KEY") and not other.keys
        server.moved_to = other.url
        assert models(server.url, key_variable="MY_KEY") and models(server.url.replace("//", "//me:secret@"))
    assert other.keys == [None, None]


@pytest.mark.parametrize("query", [f"key={KEY}", "sk-for-nobody", "v=4&key=sk-for%2Fanother"])
def test_a_query_is_hidden_however_it_is_written(query, server):
    with pytest.raises(jspec.JspecError, match="status 404") as failure:
        models(f"{server.url}/v2?{query}")
    assert "sk-for" not in str(failure.value)


@pytest.mark.parametrize("key", [KEY, "hf_abcDEF123"])
def test_a_key_in_place_of_its_variable_is_refused_and_not_repeated(key, server):
    with pytest.raises(jspec.JspecError, match="not the key itself") as failure:
        models(server.url, key_variable=key)
    assert key not in str(failure.value)


def test_a_login_does_not_silently_replace_a_named_key(server):
    with pytest.raises(jspec.JspecError, match="Give one"):
        models(server.url.replace("//", "//me:secret@"), key_variable="MY_KEY")
