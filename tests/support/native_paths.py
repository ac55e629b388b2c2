"""Sends the C++ back end's calls to a driver, which runs any vector path under sanitisers or an emulator."""

import os
import platform
import shutil
import subprocess
from functools import cache, partial

import jax
import numpy as np
import pytest
from filelock import FileLock

from jspec.storage.identity import digest
from pallas_kernels.half_width import is_half
from pallas_kernels.native import build
from tests.conftest import KEPT
from tests.support.paths import ROOT

DRIVER = ROOT / "tests/kernels/native_driver.cc"
SANITISED = (*build.compiler(), *build.FLAGS, "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
FOR_ARM = ("aarch64-linux-gnu-g++", *build.FLAGS, "-static")


@cache
def _built(command, machine):
    driver = KEPT / f"native-driver-{digest([build.library_name(), DRIVER.read_text(), command])}"
    with FileLock(f"{driver}.lock"):
        if not driver.exists():
            build.compile_program(DRIVER, driver, command, machine)
    return driver


def _run(*command, given=b""):
    # The sanitiser must be the first library, so the Makefile's allocator is left out.
    done = subprocess.run(command, input=given, capture_output=True, env=os.environ | {"LD_PRELOAD": ""})
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@cache
def _command(path):
    if path == "neon" and platform.machine() == "x86_64":
        if not (shutil.which(FOR_ARM[0]) and shutil.which("qemu-aarch64")):
            pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
        return "qemu-aarch64", _built(FOR_ARM, "aarch64"), path
    driver = _built(SANITISED, platform.machine())
    if path not in _run(driver).decode().split():
        pytest.skip(f"this processor lacks {path}")
    return driver, path


def _encoded(arrays):
    parts = (np.int64([one.ndim, *one.shape, is_half(one), one.nbytes]).tobytes() + one.tobytes() for one in arrays)
    return np.int64(len(arrays)).tobytes() + b"".join(parts)


def _call(command, operation, results, *arguments, aliases=None, **numbers):
    (shapes, structure), arguments = jax.tree.flatten(results), list(map(np.asarray, arguments))
    found = [np.full(one.shape, -12345, one.dtype) for one in shapes]
    for argument, result in (aliases or {}).items():
        found[result] = arguments[argument]
    words = [word for name, value in numbers.items() for word in (name, repr(float(value)))]
    written = _run(*command, operation, *words, given=_encoded(arguments) + _encoded(found))
    starts = np.cumsum([0] + [one.nbytes for one in found])
    pairs = zip(found, starts, strict=False)
    return structure.unflatten(np.frombuffer(written, one.dtype, one.size, at).reshape(one.shape) for one, at in pairs)


def call_on(path):
    """A stand-in for `native.call`, for concrete arrays."""
    return partial(_call, _command(path))
