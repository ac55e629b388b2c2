"""How much of which GPU a process gets. JAX's own reading of the settings is the reference."""

import contextlib
import importlib
import os
import tempfile
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

import jspec
from jspec.common.errors import JspecError, out_of_memory, require_memory
from jspec.devices import startup
from jspec.devices.startup import own_gpus

NAME, OLDER_NAME, VISIBLE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        for name in (NAME, OLDER_NAME, VISIBLE):
            os.environ.pop(name, None)
        yield


def test_importing_jspec_lets_a_model_use_the_whole_card():
    importlib.reload(jspec)
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.95


@pytest.mark.parametrize("name", [NAME, OLDER_NAME])
@pytest.mark.parametrize("is_set_first", [True, False])
def test_the_users_own_limit_wins_under_either_name(name, is_set_first):
    if not is_set_first:
        importlib.reload(jspec)
    os.environ[name] = "0.4"
    assert importlib.reload(jspec) if is_set_first else jspec.load_target
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.4


@pytest.fixture
def card(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_in_use": 20e9, "bytes_limit": 32e9})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    os.environ[OLDER_NAME] = "0.4"


@pytest.mark.parametrize(
    ("words", "needed"),
    [
        ("while trying to allocate 16.00GiB.", "17.2 GB"),
        ("while trying to allocate 17179869184 bytes.", "17.2 GB"),
        ("allocating 4000000 bytes.", "4.0 MB"),
    ],
)
def test_running_out_of_memory_says_what_was_needed_and_what_to_change(card, words, needed):
    with pytest.raises(JspecError) as caught, out_of_memory("decoding", "Lower batch_size."):
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Out of memory {words}")
    for part in ("Lower batch_size.", f"needed {needed} more", "20.0 GB of the 32.0 GB", OLDER_NAME):
        assert part in str(caught.value)


def test_what_cannot_fit_is_refused_before_it_is_loaded(card):
    require_memory(12e9, "The model", "Split it.")
    with pytest.raises(JspecError, match=r"The model needs 12.1 GB on each device. Split it. JAX holds 20.0 GB"):
        require_memory(12.1e9, "The model", "Split it.")


@pytest.fixture
def start_part(tmp_path, monkeypatch):
    """Starts a part on a host with three GPUs, and returns the GPUs that it would see. It runs on until `end`."""
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c\n")
    tool.chmod(0o755)
    (tmp_path / "jax_plugins").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(startup, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": None})))

    def start(count=1, visible=None):
        with mock.patch.dict(os.environ, {} if visible is None else {VISIBLE: visible}):
            parts.enter_context(own_gpus(count))
            return os.environ.get(VISIBLE)

    with contextlib.ExitStack() as parts:
        start.end = parts.close
        yield start


def test_parts_on_one_host_take_different_gpus(start_part):
    assert start_part(2) == "GPU-a,GPU-b"
    with pytest.raises(JspecError, match="needs 2 of this host's 3 GPUs, but other parts leave 1"):
        start_part(2)
    assert start_part() == "GPU-c"
    start_part.end()
    assert start_part() == "GPU-a"


def test_parts_keep_to_the_gpus_that_the_user_names(start_part):
    assert [start_part(), start_part(visible="0,2"), start_part(visible="0"), start_part(visible="")] == [
        "GPU-a", "2", "0", "",
    ]  # fmt: skip
    startup.jax.config.values["jax_platforms"] = "cpu"
    assert start_part() is None


@pytest.mark.parametrize(("flags", "seen"), [("--shard 1/4", "GPU-b"), ("", None)])
def test_the_corpus_command_takes_its_gpu_before_it_loads_the_target(start_part, monkeypatch, tmp_path, flags, seen):
    corpus = pytest.importorskip("jspec.cli.corpus", reason="the command needs tyro")

    def load_target(*_, **__):
        raise SystemExit(os.environ.get(VISIBLE))

    monkeypatch.setattr(corpus.TargetOptions, "load_target", load_target)
    start_part()
    with pytest.raises(SystemExit) as caught:
        corpus.main(["--out", str(tmp_path / "corpus"), *flags.split()])
    assert caught.value.code == seen
