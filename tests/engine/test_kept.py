"""A kept program is used only for what it was traced from."""

import pytest

import jspec
from jspec.drafters.plain import NoDrafter
from jspec.engine.kept import keeping_programs
from jspec.storage.files import cache_home
from tests.support.models import tiny_target


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))


def logprobs(drafter="none", **changes):
    decoder = jspec.build_decoder(tiny_target(num_hidden_layers=1, **changes), drafter)
    engine = jspec.Engine(decoder, jspec.EngineConfig(max_length=32))
    return engine.generate([[3, 7, 9]], jspec.Settings(max_new_tokens=6, end_tokens=(), logprobs=True))[0].logprobs


def kept():
    return sorted((cache_home() / "traces").iterdir())


def test_a_later_command_traces_nothing_unless_a_constant_changed_or_a_file_is_damaged(monkeypatch):
    expected = logprobs()
    with keeping_programs():
        assert logprobs() == expected
    first = kept()
    with keeping_programs(), monkeypatch.context() as patch:
        patch.setattr("jspec.engine.kept.Kept._trace", None)
        assert logprobs() == expected

    for path in first:
        path.write_bytes(path.read_bytes()[:1000])
    with keeping_programs():
        assert logprobs() == expected
    assert kept() == first and all(path.stat().st_size > 1000 for path in first)

    with keeping_programs():  # Every array is the same.
        assert logprobs(rms_norm_eps=0.5) != expected


def test_a_program_with_a_users_code_is_not_kept():
    class Own(NoDrafter):
        pass

    with keeping_programs():
        logprobs(Own())
    assert len(kept()) == 1  # The target's prefill.
