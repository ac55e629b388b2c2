import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="`make test-cuda` runs this"),
]


def output_of(*command):
    # The other tests' flags turn optimisation off, and a cached program would leave no reports behind.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("XLA_", "JAX_"))}
    # What the reports said is kept instead, beside the other tests' compiled programs.
    environment |= {"JAX_PLATFORMS": "cpu", "JSPEC_CACHE": os.environ["JAX_COMPILATION_CACHE_DIR"]}
    done = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("groups", ["llama", "meshes", "training", "others", "engine"])
def test_no_count_is_over_its_budget(groups):
    found = output_of("experiments.gpu.budget", "--layers", "3", "--targets", *groups.split())
    assert "within its budget" in found and "No budget" not in found


def test_every_built_in_method_makes_one_graph_with_no_host_round_trip():
    rows = [json.loads(line) for line in output_of("tests.cuda.round_trips").splitlines()]
    assert len(rows) == 5 and [row for row in rows if row["outside a graph"] != ["kCommandBuffer"]] == []


@pytest.mark.parametrize(("kernel", "architecture"), [("pallas", "sm_80"), ("pallas", "sm_90a"), ("mosaic", "sm_90a")])
def test_no_kernel_spills_registers_or_copies_the_cache(kernel, architecture):
    rows = [json.loads(line) for line in output_of("tests.cuda.cubins", kernel, architecture).splitlines()]
    assert len(rows) >= 4
    for row in rows:
        operation = row["name"].split()[0]
        assert any(operation in name for name in row["kernels"]) and row["spilled_bytes"] == 0, row
        if row["cache_bytes"]:
            assert row["temporary_bytes"] < row["cache_bytes"] / 4, row
        if operation == "gather_path":
            assert row["aliased_bytes"] == row["cache_bytes"], row
