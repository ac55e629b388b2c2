import json
import os
import subprocess
import sys

import pytest

from experiments.gpu.cards import bandwidth_of
from tests.support.paths import ROOT


def test_bandwidth_comes_from_the_cards_name():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "cpu"
    assert [bandwidth_of(name) for name in names] == [3.35e12, 2e12, 4.8e12, 1.555e12, 0.3e12, None]


@pytest.mark.slow
def test_a_row_that_raises_or_kills_its_process_stops_no_other(tmp_path):
    (tmp_path / "rows.py").write_text(
        "import os, pathlib, sys\nfrom experiments.gpu.run import supervise\n"
        "def jobs(sizes):\n"
        "    for name, job in dict(raises=lambda: 1 / 0, dies=lambda: os._exit(9), works=lambda: {'n': 1}).items():\n"
        "        yield (name, '', 'pallas'), job\n"
        "if __name__ == '__main__':\n    sys.exit(supervise(jobs, True, pathlib.Path('out'), (), 600))\n"
    )
    done = subprocess.run([sys.executable, "rows.py"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    found = [row.get("failed", row.get("n")) for row in json.loads((tmp_path / "out").read_text())["rows"]]
    assert (done.returncode, found) == (1, ["ZeroDivisionError: division by zero", "its process died", 1])


@pytest.mark.slow
def test_the_rehearsal_fills_every_row(tmp_path):
    command = sys.executable, "-m", "experiments.gpu.run", "--rehearse", "--seconds", "3000", "--out", tmp_path / "out"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "out").read_text())
    assert not [row for row in found["rows"] if "failed" in row or "skipped" in row]
    assert {"flex", "cudnn folded"} <= {row["names"][2] for row in found["rows"]} and len(found["ratios"]) >= 2
    assert found["rows"][-1]["names"][0] == "main job" and found["rows"][-1]["plain_steps_per_round"] > 1
