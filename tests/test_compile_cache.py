"""A full disk, in the compile cache and in a command."""

import errno
import os
import resource
import sys
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from jspec import cli
from jspec.common.errors import JspecError
from jspec.storage.compile_cache import use_compile_cache
from jspec.storage.files import WriteError, cache_home

FULL = os.strerror(errno.ENOSPC)


@pytest.fixture
def folder():
    """jspec's own cache, empty, in place of the one that the tests share."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    jax.config.update(names[0], None)
    compilation_cache.reset_cache()
    use_compile_cache()
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield cache_home() / "compiled"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_afresh():
    assert int(jax.jit(lambda x: 3 * x)(np.int32(2))) == 6  # A new function, which only the cache on disk can know.


@pytest.mark.parametrize("kept", [0, 100])
def test_a_cut_entry_is_written_again_without_a_warning_and_then_used(folder, kept):
    compile_afresh()
    (entry,) = folder.glob("*-cache")
    os.truncate(entry, kept)
    compile_afresh()
    healed = entry.stat()
    assert compilation_cache.decompress_executable(entry.read_bytes())
    compile_afresh()
    assert entry.stat().st_mtime_ns == healed.st_mtime_ns


def test_a_write_that_fails_leaves_no_entry_and_warns_once(folder, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        compile_afresh()
        compile_afresh()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.glob("*-cache"))
    assert capsys.readouterr().err.count("Compiled programs cannot be kept") == 1


def command_that(monkeypatch, work):
    monkeypatch.setitem(sys.modules, "jspec.cli.demo", SimpleNamespace(main=lambda _: work()))
    return cli.main(["demo"])


def raising(error, cause=None):
    def work():
        raise error from cause

    return work


@pytest.mark.parametrize(
    ("error", "cause", "message"),
    [
        (OSError(errno.ENOSPC, FULL, "a/b"), None, f"{FULL}, for a/b. Make room"),
        (
            RuntimeError("a thread failed"),
            OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
            "quota exceeded. Make room",
        ),
        (ValueError(f"RESOURCE_EXHAUSTED: [OS error 28: {FULL}]\n" * 50), None, f"Error: {FULL}. Make room"),
        (JspecError("The download failed."), OSError(errno.ENOSPC, FULL), f"Error: {FULL}. Make room"),
        (WriteError(f"Cannot write a: {FULL}."), OSError(errno.ENOSPC, FULL, "b"), f"Error: Cannot write a: {FULL}."),
    ],
)
def test_a_full_disk_gives_one_message_with_the_cause(monkeypatch, capsys, error, cause, message):
    assert command_that(monkeypatch, raising(error, cause)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bug_keeps_its_traceback(monkeypatch):
    with pytest.raises(KeyError):
        command_that(monkeypatch, raising(KeyError("a bug")))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no device that is always full")
def test_output_to_a_full_disk_is_an_error_and_not_a_silent_loss(monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert command_that(patch, lambda: print("a result")) == 2
    assert FULL in capsys.readouterr().err
