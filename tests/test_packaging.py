"""Installs as a user would make them, with no PyTorch, run from outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.models import checkpoint
from tests.support.paths import ROOT


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_wheel_and_a_git_url(tmp_path):
    source, tools = tmp_path / "source", tmp_path / "env/bin"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m Test"):
        run("git", *command.split(), cwd=source)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    (tmp_path / "prompts.txt").write_text("hi")
    outputs = []
    for requirement in (*tmp_path.glob("*.whl"), f"git+{source.as_uri()}"):
        run(tools / "pip", "uninstall", "--yes", "jspec", cwd=tmp_path)
        run(tools / "pip", "install", "--no-compile", requirement, cwd=tmp_path)
        outputs.append(run(tools / "jspec", "generate", "hi", "--target", checkpoint(), cwd=tmp_path))
    run(tools / "jspec", "bench", "--prompts", "prompts.txt", "--target", checkpoint(), "--out", "run", cwd=tmp_path)
    run(tools / "jspec", "report", "run", cwd=tmp_path)
    assert len(outputs) == 2 and outputs[0] == outputs[1] != "\n"
    assert "torch" not in run(tools / "pip", "list", cwd=tmp_path).split()
