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
ENTRY_POINTS = {"attention": "tree_attention", "gather": "gather_path", "training": "span_attention_keys"}


@pytest.mark.parametrize(("kernel", "architecture"), [("pallas", "sm_80"), ("pallas", "sm_90a"), ("mosaic", "sm_90a")])
def test_no_kernel_spills_registers_or_copies_the_cache(kernel, architecture):
    # The other tests' flags turn optimisation off, and a cached program would leave no PTX behind.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("XLA_", "JAX_"))}
    command = sys.executable, "-m", "tests.cuda.cubins", kernel, architecture
    done = subprocess.run(command, cwd=ROOT, env=environment | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(rows) >= 4
    for row in rows:
        operation = row["name"].split()[0]
        entry_point = "mosaic_gpu" if kernel == "mosaic" else ENTRY_POINTS[operation]
        assert any(entry_point in name for name in row["kernels"]) and row["spilled_bytes"] == 0, row
        if operation != "training":
            assert row["temporary_bytes"] < row["cache_bytes"] / 2, row
        if operation == "gather":
            assert row["aliased_bytes"] == 2 * row["cache_bytes"], row
