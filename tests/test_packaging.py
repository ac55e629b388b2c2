"""Installs as a user would make them, with no PyTorch, run from outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from jspec.storage.identity import digest
from tests.conftest import KEPT
from tests.support.models import checkpoint
from tests.support.paths import ROOT

BACK_END = "from pallas_kernels import native; print(native.missing())"


def run(*command, cwd, **variables):
    environment = os.environ | {"PYTHONPATH": ""} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("has_gpu", "pythons", "chosen"),
    [
        (True, {"python3": 11, "python3.12": 12}, "python3.12"),
        (True, {"python3": 13, "python3.12": 12}, "python3"),
        (True, {"python3": 11}, "python3"),
        (False, {"python3": 11, "python3.12": 12}, "python3"),
        (False, {"python3": 14, "python3.11": 11}, "python3.11"),
    ],
)
def test_with_a_gpu_make_install_prefers_a_python_whose_jax_has_mosaic(tmp_path, has_gpu, pythons, chosen):
    scripts = {
        name: f'exec {sys.executable} -S -c "import sys; sys.version_info = (3, {minor}); $2"'
        for name, minor in pythons.items()
    }
    for name, script in (scripts | {"nvidia-smi": f"exit {int(not has_gpu)}"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = shutil.which("make"), "--dry-run", "install", f"VENV={tmp_path}/env"
    planned = subprocess.run(command, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True).stdout
    assert planned.startswith(f"{chosen} -m venv") and ("[cuda12]" in planned) == has_gpu


@pytest.mark.slow
def test_a_wheel_a_git_url_and_no_compiler(tmp_path):
    # The dependencies are kept for the next run. jspec itself is installed afresh.
    versions = digest([sys.version, sys.base_prefix, (ROOT / "pyproject.toml").read_text()])
    source, tools = tmp_path / "source", KEPT / f"packaging-{versions}/bin"
    unwanted = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "*.so")
    shutil.copytree(ROOT, source, ignore=unwanted)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m Test"):
        run("git", *command.split(), cwd=source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)  # The wheel is made from the sdist.
    run(sys.executable, "-m", "venv", tools.parent, cwd=tmp_path)
    (tmp_path / "prompts.txt").write_text("hi")
    outputs = []
    for requirement in (*tmp_path.glob("*.whl"), f"git+{source.as_uri()}"):
        run(tools / "pip", "uninstall", "--yes", "jspec", cwd=tmp_path)
        run(tools / "pip", "install", "--no-compile", requirement, cwd=tmp_path)
        assert run(tools / "python", "-c", BACK_END, cwd=tmp_path) == "None\n"
        outputs.append(run(tools / "jspec", "generate", "hi", "--target", checkpoint(), cwd=tmp_path))
    run(tools / "jspec", "bench", "--prompts", "prompts.txt", "--target", checkpoint(), "--out", "run", cwd=tmp_path)
    run(tools / "jspec", "report", "run", cwd=tmp_path)
    assert len(outputs) == 2 and outputs[0] == outputs[1] != "\n"
    assert "torch" not in run(tools / "pip", "list", cwd=tmp_path).split()

    run(tools / "pip", "install", "--no-compile", "--no-deps", source, cwd=tmp_path, CXX="no-such-compiler")
    assert "a C++ compiler" in run(tools / "python", "-c", BACK_END, cwd=tmp_path, CXX="no-such-compiler")
