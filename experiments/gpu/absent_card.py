"""Compile for a GPU that is not there. This needs JAX's CUDA plug-in and `ptxas`, which `make test-cuda` installs."""

import inspect
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import get_args
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.common.sharding import DATA, MODEL
from jspec.storage.identity import disk_cached
from pallas_kernels.back_ends import Operation

_READERS = "absent_card.py", "hlo_text.py", "launches.py"
# The machine code is never run, and neither the schedule nor the PTX depends on how well `ptxas` polishes it.
_UNPOLISHED = {"xla_gpu_disable_gpuasm_optimizations": True}
# For a caller that reads only the schedule, which is fixed before LLVM runs.
SCHEDULE_ONLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_STAND_IN = """#!/bin/sh
if [ "$2" = -o ] && ! grep -qE '\\.entry \\w*({own})' "$1"; then exec cp "{empty}" "$3"; fi
exec "{ptxas}" "$@"
"""
H100_BYTES = 84_942_979_072
CARDS = {
    # With only the shared memory of an A10, an L40 or an RTX 4090, so that what compiles fits those too.
    "sm_80": ("NVIDIA A100-SXM4-80GB", "major: 8", 108, 101_376),
    "sm_90a": ("NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES", 132, 232_448),
}
# With no driver's version, XLA assumes an old one and leaves every conditional outside its CUDA graphs.
_DESCRIPTION = """
platform_name: "CUDA" device_description_str: "{}" dnn_version_info {{ major: 9 minor: 10 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  driver_version: "13.0.0" runtime_version: "13.0.0"
  cuda_compute_capability {{ {} }} core_count: {} shared_memory_per_block_optin: {}
  fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32 threads_per_block_limit: 1024
  threads_per_core_limit: 2048 shared_memory_per_block: 49152 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: {}
}}"""


@cache
def absent_mesh(data=1, model=1, architecture="sm_90a"):
    """A mesh of cards in one host, with jspec's axes."""
    description, topology = _DESCRIPTION.format(*CARDS[architecture], H100_BYTES), f"1x1x{data * model}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=description, topology=topology).devices
    return Mesh(np.reshape(devices, (data, model)), (DATA, MODEL))


def lower_for(architecture: str, function, arguments, static=(), mesh=None):
    """Lower a jitted `function` for the shapes of `arguments`, then `static`.

    On a `mesh` from `absent_mesh`, an argument that has no sharding is whole on every card.
    """
    whole = NamedSharding(mesh or absent_mesh(architecture=architecture), PartitionSpec())

    def placed(array):
        own = mesh and getattr(array, "sharding", None)
        is_placed = isinstance(own, NamedSharding) and own.mesh == mesh
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=own if is_placed else whole)

    with jax.sharding.use_abstract_mesh(whole.mesh.abstract_mesh):
        return function.lower(*jax.tree.map(placed, arguments), *static)


def findings(read, architecture: str, function, arguments, static=(), mesh=None, assemble=True, **options):
    """The JSON value of `read(dump, compiled)`, where `read` is a `partial` whose arguments are JSON.

    It is kept in jspec's cache, since a program from JAX's own compile cache would leave no reports in `dump`.
    Without `assemble`, only jspec's own kernels become machine code. That halves the time, and changes no report.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or moving a line of source would change the program.
    lowered = lower_for(architecture, function, arguments, static, mesh)
    readers = [Path(inspect.getfile(read.func)), *(Path(__file__).with_name(name) for name in _READERS)]
    about = {
        "program": lowered.as_text(debug_info=True),
        "compiler": [architecture, assemble, options, os.environ.get("XLA_FLAGS"), _compiler_versions()],
        "reader": [read.func.__name__, read.args, read.keywords, [path.read_text() for path in readers]],
    }

    def compile_and_read():
        with tempfile.TemporaryDirectory() as dump, tempfile.TemporaryDirectory() as tools:
            skipping = {} if assemble else {"xla_gpu_cuda_data_dir": _tools_that_skip_fusions(Path(tools))}
            return read(Path(dump), _compiled(lowered, dump, _UNPOLISHED | skipping | options))

    return disk_cached("absent-card", about, compile_and_read)


def ptxas():
    return next(path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/ptxas"))


def _tools_that_skip_fusions(folder):
    """Fill `folder` as a CUDA install whose `ptxas` gives an empty kernel for each that XLA wrote."""
    empty, stand_in = folder / "empty", folder / "bin" / "ptxas"
    empty.with_suffix(".ptx").write_text(".version 8.0\n.target sm_90a\n.address_size 64\n.entry empty() { ret; }\n")
    subprocess.run([ptxas(), "-arch=sm_90a", empty.with_suffix(".ptx"), "-o", empty], check=True)
    (folder / "nvvm").symlink_to(ptxas().parents[1] / "nvvm")
    stand_in.parent.mkdir()
    stand_in.write_text(_STAND_IN.format(own="|".join(get_args(Operation)), empty=empty, ptxas=ptxas()))
    stand_in.chmod(0o755)
    return str(folder)


@cache
def _compiler_versions():
    found = {one.name: one.version for one in metadata.distributions()}
    return {name: version for name, version in found.items() if name.startswith(("jax", "nvidia"))}


def _compiled(lowered, dump, options):
    # Mosaic GPU has a compiler of its own.
    with mock.patch.dict(os.environ, {"MOSAIC_GPU_DUMP_TO": str(dump)} if "xla_dump_emitter_re" in options else {}):
        return lowered.compile({"xla_dump_to": str(dump), **options})
