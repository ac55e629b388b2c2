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
from pallas_kernels.common import PAGE, HeadShape
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.span_attention import span_attention
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.layout import Options

H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"))
CALLS = {"pallas": "xla.gpu.triton", "mosaic": "@mosaic_gpu"}
OFFERED = [
    (kernel, dtype)
    for kernel in BACK_ENDS
    for dtype in ("float32", "bfloat16")
    if BACK_ENDS[kernel].generations and not unmet_need(kernel, 128, dtype, generation=9)
]
each_back_end = pytest.mark.parametrize(("kernel", "dtype"), OFFERED)
PREFIX, TABLE = Shape((2,), "int32"), Shape((2, 34), "int32")


def lowered(function, *arguments):
    with jax.sharding.use_abstract_mesh(H100):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def launches(text, operation, kernel):
    return text.count(CALLS[back_end_for(operation, kernel)])


def test_nothing_in_the_table_is_left_out_here():
    assert {kernel for kernel, _ in OFFERED} == CALLS.keys() - (
        {"mosaic"} if jax.__version_info__ < (0, 11, 2) else set()
    )
    on_gpu = [one for one in get_args(Operation) if any(one not in BACK_ENDS[kernel].lacks for kernel in CALLS)]
    assert all(f"test_{operation}" in globals() for operation in on_gpu)


def with_each_back_end(names, cases, size_of):
    """Each case, with each back end that is offered for its head size."""
    found = [(*case, *way) for case in cases for way in OFFERED if not unmet_need(way[0], size_of(case), way[1])]
    return pytest.mark.parametrize((*names, "kernel", "dtype"), found)


@with_each_back_end(
    ("length", "nodes", "shape", "window"),
    [
        (1, 1, HeadShape.plain(9, 3, 64), 0),
        (10, 60, HeadShape.plain(8, 8, 80), 0),
        (60, 60, HeadShape.plain(8, 4, 96), 1024),
        (128, 128, HeadShape.plain(32, 8, 128), 0),
        (8, 8, HeadShape.plain(8, 4, 256), 0),
        (8, 8, HeadShape.plain(8, 1, 512), 0),
        (8, 8, HeadShape(20, 1, 576, 512, 576), 0),
    ],
    lambda case: case[2].key_size,
)
def test_tree_attention(length, nodes, shape, window, kernel, dtype):
    queries = Shape((2, length, shape.heads, shape.key_size), dtype)
    pool = Shape((1, 69, shape.kv_heads, PAGE, shape.width), dtype)
    options = Options(value_size=shape.value_size, window=window, keep_first=window // 256)
    attend = partial(tree_attention, kernel=kernel, options=options)
    text = lowered(attend, queries, pool, TABLE, PREFIX, Shape((2, length, nodes), bool))
    assert launches(text, "tree_attention", kernel) == 1


@each_back_end
@pytest.mark.parametrize(("width", "steps"), [(128, 2), (160, 5), (192, 9), (256, 9), (576, 5), (1024, 5)])
def test_gather_path(width, steps, kernel, dtype):
    pool = Shape((2, 34, 4, PAGE, width), dtype)
    text = lowered(partial(gather_paths, kernel=kernel), (pool, pool), TABLE, PREFIX, Shape((2, steps), "int32"))
    assert launches(text, "gather_path", kernel) == 1 and "output_operand_aliases" in text


@with_each_back_end(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256), (576, 512)], max)
def test_span_attention(size, value_size, kernel, dtype):
    operands = [Shape((2, 8, *own), dtype) for own in ((900, size), (2000, size), (2000, value_size))]
    gradient = jax.grad(lambda *operands: span_attention(*operands, kernel)[1].sum(), (0, 1, 2))
    text, used = lowered(gradient, *operands, *[Shape((2, 900), "int32")] * 2), "pallas" if size > 256 else kernel
    assert launches(text, "span_attention", used) == {"pallas": 3, "mosaic": 4}[used]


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
