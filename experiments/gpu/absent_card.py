"""Compile for a GPU that is not there. This needs JAX's CUDA plug-in and `ptxas`, which `make test-cuda` installs."""

import os
from pathlib import Path

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

CARDS = {
    "sm_80": ("NVIDIA A100-SXM4-80GB", "major: 8", 108, 166_912),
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
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
}}"""


def compile_for(architecture: str, function, arguments, dump: Path, static=(), **options):
    """Compile a jitted `function` for the shapes of `arguments`, then `static`. XLA's reports go to `dump`."""
    description = _DESCRIPTION.format(*CARDS[architecture])
    devices = topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices
    sharding = NamedSharding(Mesh(devices, "device"), PartitionSpec())
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arguments)
    if "xla_dump_emitter_re" in options:  # Mosaic GPU has a compiler of its own.
        os.environ["MOSAIC_GPU_DUMP_TO"] = str(dump)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return function.lower(*shapes, *static).compile({"xla_dump_to": str(dump), **options})
