"""Compile every kernel to machine code for a GPU that is not there, and print what each needs, as JSON Lines.

This runs as a process of its own, since a compiler error can abort it.
"""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from experiments.gpu.absent_card import findings
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention

PTXAS = next(path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/ptxas"))
# Query heads, key heads, head size, and sizes of tree that together reach every default block.
SHAPES = [(9, 3, 64, (1, 8, 128)), (8, 8, 80, (64,)), (8, 4, 96, (8,)), (32, 8, 128, (1, 8, 512)), (8, 4, 256, (1, 64))]


def cases(kernel):
    """Each program's name, function and arguments, and the bytes of its caches."""
    for heads, kv_heads, size, trees in SHAPES:
        in_float32_too = kernel == "pallas" and size in (64, 128, 256)
        for dtype in ("bfloat16", "float32")[: 1 + in_float32_too]:
            cache, prefix = Shape((2, kv_heads, 2, 16_384, size), dtype), Shape((2,), "int32")
            cache_bytes = cache.size * cache.dtype.itemsize
            for nodes in trees if (kernel, dtype) == ("pallas", "bfloat16") else trees[-1:]:
                queries, mask = Shape((2, nodes, heads, size), dtype), Shape((2, nodes, nodes), bool)
                attend = jax.jit(partial(tree_attention, kernel=kernel))
                yield (
                    f"tree_attention {dtype} {size} {nodes}",
                    attend,
                    (queries, cache, prefix, mask),
                    cache_bytes,
                )
            layers = (cache,) * 3
            gather = jax.jit(partial(gather_paths, kernel=kernel), donate_argnums=0)
            yield f"gather_path {dtype} {size}", gather, (layers, prefix, Shape((2, 9), "int32")), 3 * cache_bytes
            keys, bounds = Shape((1, kv_heads, 2048, size), dtype), Shape((1, 2048), "int32")
            gradient = jax.jit(jax.grad(partial(summed_span_attention, kernel), (0, 1, 2)))
            yield f"span_attention {dtype} {size}", gradient, (keys, keys, keys, bounds, bounds), None
    ring, mask = Shape((2, 8, 2, 4608, 128), "bfloat16"), Shape((2, 32, 32), bool)
    operands = Shape((2, 32, 32, 128), "bfloat16"), ring, prefix, mask, Shape((2, 32), "bfloat16")
    windowed = jax.jit(lambda *arrays: tree_attention(*arrays[:4], kernel, window=4096, sinks=arrays[4]))
    yield "tree_attention in a window", windowed, operands, 2 * ring.size
    layers, gather = (Shape((2, 8, 2, 640, 64), "bfloat16"),), partial(gather_paths, kernel=kernel, ring=True)
    yield (
        "gather_path in a ring",
        jax.jit(gather, donate_argnums=0),
        (layers, prefix, Shape((2, 9), "int32")),
        2 * layers[0].size,
    )
    if kernel == "pallas":
        for dtype, rows in (("bfloat16", 16), ("bfloat16", 64), ("float32", 64)):
            operands = (
                Shape((40, rows, 2880), dtype),
                Shape((32, 5760, 2880), dtype),
                Shape((40,), "i4"),
                Shape((), "i4"),
            )
            yield f"grouped_product {dtype} {rows}", jax.jit(partial(grouped_product, kernel=kernel)), operands, None
        yield "top_k", jax.jit(partial(top_log_probs, count=10, kernel=kernel)), (Shape((2, 10, 32_000), "f4"),), None


def summed_span_attention(kernel, *operands):
    return sum(jnp.sum(part.astype(jnp.float32) ** 2) for part in span_attention(*operands, kernel))


def needs(architecture, dump, compiled):
    commands = ([PTXAS, "-v", f"-arch={architecture}", path, "-o", dump / "cubin"] for path in dump.glob("*.ptx"))
    reports = "".join(subprocess.run(one, check=True, capture_output=True, text=True).stderr for one in commands)
    return {
        "kernels": re.findall(r"Compiling entry function '(\w+)'", reports),
        "registers": max(map(int, re.findall(r"Used (\d+) registers", reports)), default=None),
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", reports))),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "aliased_bytes": compiled.memory_analysis().alias_size_in_bytes,
    }


def main(kernel, architecture):
    for name, function, arguments, cache_bytes in cases(kernel):
        found = findings(partial(needs, architecture), architecture, function, arguments, xla_dump_emitter_re="ptx")
        print(json.dumps({"name": name, "cache_bytes": cache_bytes, **found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
