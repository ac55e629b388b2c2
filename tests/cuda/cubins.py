"""Compile every kernel to machine code for a GPU that is not there, and print what each needs, as JSON Lines.

This runs as a process of its own, since a compiler error can abort it.
"""

import json
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from experiments.gpu.absent_card import findings, ptxas
from pallas_kernels.back_ends import back_end_for
from pallas_kernels.common import PAGE, HeadShape
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.gather_path.triton import COLUMNS
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.layout import Options

# The heads, and sizes of tree that together reach every default block.
SHAPES = {
    HeadShape.plain(9, 3, 64): (1, 8, 128),
    HeadShape.plain(8, 8, 80): (64,),
    HeadShape.plain(8, 4, 96): (8,),
    HeadShape.plain(32, 8, 128): (1, 8, 512),
    HeadShape.plain(8, 4, 256): (1, 64),
    HeadShape.plain(8, 2, 512): (1, 32),
    HeadShape(20, 1, 576, 512, 576): (32,),
}
TABLE, PREFIX = Shape((2, 256), "int32"), Shape((2,), "int32")


def attention_case(kernel, shape, dtype, nodes, window=0):
    pages = TABLE.size * 2 * shape.key_size // shape.width  # The same bytes where values overlap keys.
    pool = Shape((1, pages, shape.kv_heads, PAGE, shape.width), dtype)
    queries, mask = Shape((2, nodes, shape.heads, shape.key_size), dtype), Shape((2, nodes, nodes), bool)
    options = Options(value_size=shape.value_size, window=window, keep_first=window // 1024)
    sinks = Shape((2, shape.heads), dtype) if window else None
    attend = jax.jit(lambda sinks, *operands: tree_attention(*operands, kernel, options=options, sinks=sinks))
    name = f"tree_attention {dtype} {shape.key_size} {nodes} {window}"
    return name, attend, (sinks, queries, pool, TABLE, PREFIX, mask), pool.size * pool.dtype.itemsize


def cases(kernel):
    """Each program's name, function and arguments, and the bytes of its pools."""
    for shape, trees in SHAPES.items():
        size, in_float32_too = shape.key_size, kernel == "pallas" and shape.key_size in (64, 128, 256)
        for dtype in ("bfloat16", "float32")[: 1 + in_float32_too]:
            for nodes in trees if (kernel, dtype) == ("pallas", "bfloat16") else trees[-1:]:
                yield (case := attention_case(kernel, shape, dtype, nodes))
            if kernel == "mosaic" or shape.width <= COLUMNS or size == 576:  # Other widths give the same kernel.
                gather = jax.jit(partial(gather_paths, kernel=kernel), donate_argnums=0)
                operands = (case[2][2],) * 3, TABLE, PREFIX, Shape((2, 9), "int32")
                yield f"gather_path {dtype} {size}", gather, operands, 3 * case[3]
            # Mosaic GPU pads 80 and 96 to 128.
            if back_end_for("span_attention", kernel, size) == kernel and (kernel == "pallas" or size % 64 == 0):
                keys, values = (Shape((1, shape.kv_heads, 2048, own), dtype) for own in (size, shape.value_size))
                gradient = jax.jit(jax.grad(partial(summed_span_attention, kernel), (0, 1, 2)))
                operands = keys, keys, values, *[Shape((1, 2048), "int32")] * 2
                yield f"span_attention {dtype} {size}", gradient, operands, None
    for shape in (HeadShape.plain(32, 8, 128), HeadShape.plain(8, 4, 256)):
        yield attention_case(kernel, shape, "bfloat16", 32, window=4096)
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
    commands = ([ptxas(), "-v", f"-arch={architecture}", path, "-o", dump / "cubin"] for path in dump.glob("*.ptx"))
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
