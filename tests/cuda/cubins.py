"""Compile every kernel to machine code for a GPU that is not there, and print what each needs, as JSON Lines.

This runs as a process of its own, since a compiler error can abort it.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels.gather_path import gather_path
from pallas_kernels.span_attention import span_attention
from pallas_kernels.tree_attention import tree_attention

PTXAS = next(path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/ptxas"))
CARDS = {
    "sm_80": ("NVIDIA A100-SXM4-80GB", "major: 8", 108, 166_912),
    "sm_90a": ("NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES", 132, 232_448),
}
TARGET = """
platform_name: "CUDA" device_description_str: "{}" dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ {} }} core_count: {} shared_memory_per_block_optin: {}
  fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32 threads_per_block_limit: 1024
  threads_per_core_limit: 2048 shared_memory_per_block: 49152 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
}}"""


def cases(kernel):
    """Each program, with its arguments' shapes and the places of those to donate."""
    dtypes = ["bfloat16"] if kernel == "mosaic" else ["bfloat16", "float32"]
    for dtype, (heads, kv_heads, size) in itertools.product(dtypes, [(9, 3, 64), (32, 8, 128)]):
        cache, prefix = ((2, kv_heads, 16_384, size), dtype), ((2,), "int32")
        # These reach every default block size. In float32 there is only one.
        for nodes in (1, 8, 128) if (kernel, dtype) == ("pallas", "bfloat16") else (128,):
            shapes = ((2, nodes, heads, size), dtype), cache, cache, prefix, ((2, nodes, nodes), "bool")
            yield f"attention {dtype} {size} {nodes}", partial(tree_attention, kernel=kernel), shapes, ()
        shapes = cache, cache, prefix, ((2, 9), "int32")
        yield f"gather {dtype} {size}", partial(gather_path, kernel=kernel), shapes, (0, 1)
        if kernel == "pallas":
            keys, bounds = ((1, kv_heads, 2048, size), dtype), ((1, 2048), "int32")
            yield (
                f"training {dtype} {size}",
                jax.grad(summed_span_attention, (0, 1, 2)),
                (*[keys] * 3, bounds, bounds),
                (),
            )


def summed_span_attention(*operands):
    return sum(jnp.sum(part.astype(jnp.float32) ** 2) for part in span_attention(*operands, "pallas"))


def main(kernel, architecture):
    card = TARGET.format(*CARDS[architecture])
    devices = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1").devices
    sharding = NamedSharding(Mesh(devices, "device"), PartitionSpec())
    for name, function, shapes, donated in cases(kernel):
        arguments = [jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes]
        with tempfile.TemporaryDirectory() as dump, jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            options = {"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"}
            os.environ["MOSAIC_GPU_DUMP_TO"] = dump
            compiled = jax.jit(function, donate_argnums=donated).lower(*arguments).compile(options)
            reports = "".join(
                subprocess.run(
                    [PTXAS, "-v", f"-arch={architecture}", path, "-o", f"{dump}/cubin"],
                    check=True, capture_output=True, text=True,
                ).stderr
                for path in Path(dump).glob("*.ptx")
            )  # fmt: skip
        row = {
            "name": name,
            "kernels": re.findall(r"Compiling entry function '(\w+)'", reports),
            "registers": max(map(int, re.findall(r"Used (\d+) registers", reports)), default=None),
            "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", reports))),
            "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
            "aliased_bytes": compiled.memory_analysis().alias_size_in_bytes,
            "cache_bytes": arguments[1].size * arguments[1].dtype.itemsize,
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
