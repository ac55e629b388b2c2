"""Lowering for CUDA needs no GPU, and refuses much that the interpreter accepts."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import AbstractDevice, AbstractMesh

from jspec.decode import GPU_OPTIONS
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.span_attention import span_attention
from pallas_kernels.tree_attention import tree_attention

H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"))


def lowered_for_cuda(function, *args):
    with jax.sharding.use_abstract_mesh(H100):
        return function.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (32, 8, 128)])
@pytest.mark.parametrize(("length", "nodes"), [(1, 1), (10, 60), (60, 60), (128, 128)])
def test_tree_attention(length, nodes, heads, kv_heads, size, dtype):
    cache = Shape((2, kv_heads, 2176, size), dtype)
    operands = (
        Shape((2, length, heads, size), dtype),
        cache,
        cache,
        Shape((2,), "int32"),
        Shape((2, length, nodes), bool),
    )
    assert "triton" in lowered_for_cuda(tree_attention, *operands, "pallas")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("steps", [2, 5, 9])
def test_gather_path_is_in_place(steps, dtype):
    cache = Shape((2, 8, 2176, 128), dtype)
    text = lowered_for_cuda(gather_paths, (cache, cache), Shape((2,), "int32"), Shape((2, steps), "int32"), "pallas")
    assert "triton" in text and "output_operand_aliases" in text


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_span_attention_and_its_gradient(dtype):
    queries, keys, bounds = Shape((2, 8, 900, 128), dtype), Shape((2, 8, 2000, 128), dtype), Shape((2, 900), "int32")
    gradient = jax.jit(jax.grad(lambda *operands: span_attention(*operands, "pallas")[1].sum(), (0, 1, 2)))
    assert lowered_for_cuda(gradient, queries, keys, keys, bounds, bounds).count("xla.gpu.triton") == 3


@pytest.mark.parametrize("form", GPU_OPTIONS)
def test_this_jax_knows_the_options_that_a_gpu_is_given(form):
    assert jax.jit(lambda x: x + 1, compiler_options=GPU_OPTIONS[form])(1) == 2
