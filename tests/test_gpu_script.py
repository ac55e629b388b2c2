import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_the_rehearsal_fills_every_row(tmp_path):
    command = sys.executable, "-m", "experiments.gpu.run", "--rehearse", "--seconds", "3000", "--out", tmp_path / "out"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "out").read_text())
    assert not [row for row in found["rows"] if "failed" in row or "skipped" in row]
    assert {"flex", "cudnn folded"} <= {row["names"][2] for row in found["rows"]} and len(found["ratios"]) >= 2
