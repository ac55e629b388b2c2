"""Every operation of every back end that this JAX is offered must lower for an H100.

Lowering needs no GPU and no CUDA plug-in, and refuses much that the interpreters accept.
"""

from functools import partial
from typing import get_args

import jax
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import AbstractDevice, AbstractMesh

from jspec.decode import GPU_OPTIONS
from pallas_kernels.back_ends import BACK_ENDS, Operation, back_end_for, unmet_need
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention

H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"))
CALLS = {"pallas": "xla.gpu.triton", "mosaic": "@mosaic_gpu"}
OFFERED = [
    (kernel, dtype)
    for kernel in BACK_ENDS
    for dtype in ("float32", "bfloat16")
    if kernel != "xla" and not unmet_need(kernel, 128, dtype, generation=9)
]
each_back_end = pytest.mark.parametrize(("kernel", "dtype"), OFFERED)
PREFIX = Shape((2,), "int32")


def lowered(function, *arguments):
    with jax.sharding.use_abstract_mesh(H100):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def launches(text, operation, kernel):
    return text.count(CALLS[back_end_for(operation, kernel)])


def test_nothing_in_the_table_is_left_out_here():
    assert {kernel for kernel, _ in OFFERED} == CALLS.keys() - (
        {"mosaic"} if jax.__version_info__ < (0, 11, 2) else set()
    )
    assert all(f"test_{operation}" in globals() for operation in get_args(Operation))


@each_back_end
@pytest.mark.parametrize(
    ("length", "nodes", "heads", "kv_heads", "size", "window"),
    [
        (1, 1, 9, 3, 64, 0),
        (10, 60, 8, 8, 80, 0),
        (60, 60, 8, 4, 96, 1024),
        (128, 128, 32, 8, 128, 0),
        (8, 8, 8, 4, 256, 0),
    ],
)
def test_tree_attention(length, nodes, heads, kv_heads, size, window, kernel, dtype):
    queries, cache = Shape((2, length, heads, size), dtype), Shape((2, kv_heads, 2, 2176, size), dtype)
    attend = partial(tree_attention, kernel=kernel, window=window)
    text = lowered(attend, queries, cache, PREFIX, Shape((2, length, nodes), bool))
    assert launches(text, "tree_attention", kernel) == 1


@each_back_end
@pytest.mark.parametrize(
    ("size", "steps", "ring"), [(64, 2, False), (80, 5, False), (96, 9, True), (128, 9, False), (256, 5, False)]
)
def test_gather_path(size, steps, ring, kernel, dtype):
    cache = Shape((2, 4, 2, 2176, size), dtype)
    gather = partial(gather_paths, kernel=kernel, ring=ring)
    text = lowered(gather, (cache, cache), PREFIX, Shape((2, steps), "int32"))
    assert launches(text, "gather_path", kernel) == 1 and "output_operand_aliases" in text


@each_back_end
@pytest.mark.parametrize("size", [64, 128, 256])  # Other head sizes are padded to these.
def test_span_attention(size, kernel, dtype):
    queries, keys, bounds = Shape((2, 8, 900, size), dtype), Shape((2, 8, 2000, size), dtype), Shape((2, 900), "int32")
    gradient = jax.grad(lambda *operands: span_attention(*operands, kernel)[1].sum(), (0, 1, 2))
    text = lowered(gradient, queries, keys, keys, bounds, bounds)
    assert launches(text, "span_attention", kernel) == {"pallas": 3, "mosaic": 4}[kernel]


@each_back_end
def test_grouped_product(kernel, dtype):
    operands = Shape((40, 16, 2880), dtype), Shape((32, 5760, 2880), dtype), Shape((40,), "int32"), Shape((), "int32")
    assert launches(lowered(partial(grouped_product, kernel=kernel), *operands), "grouped_product", kernel) == 1


@pytest.mark.parametrize("kernel", dict(OFFERED))
def test_top_k(kernel):
    text = lowered(partial(top_log_probs, count=10, kernel=kernel), Shape((2, 10, 32_000), "float32"))
    assert launches(text, "top_k", kernel) >= 1


@pytest.mark.parametrize("form", GPU_OPTIONS)
def test_this_jax_knows_the_options_that_a_gpu_is_given(form):
    assert jax.jit(lambda x: x + 1, compiler_options=GPU_OPTIONS[form])(1) == 2
