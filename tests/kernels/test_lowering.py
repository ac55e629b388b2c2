"""Lowering for CUDA needs no GPU, and refuses much that the interpreter accepts."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import AbstractDevice, AbstractMesh

import jspec
from pallas_kernels.gather_path import gather_path
from pallas_kernels.tree_attention import tree_attention
from tests.support.decoding import ENDLESS, decoder_for

H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"))


def lowered_for_cuda(function, *args):
    with jax.sharding.use_abstract_mesh(H100):
        return function.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (32, 8, 128)])
@pytest.mark.parametrize(("length", "nodes"), [(1, 1), (10, 60), (60, 60), (128, 128)])
def test_tree_attention(length, nodes, heads, kv_heads, size, dtype):
    cache = Shape((2, kv_heads, 2176, size), dtype)
    operands = Shape((2, length, heads, size), dtype), cache, cache, Shape((2,), int), Shape((2, length, nodes), bool)
    assert "triton" in lowered_for_cuda(tree_attention, *operands, "pallas")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("steps", [2, 5, 9])
def test_gather_path_is_in_place(steps, dtype):
    cache = Shape((2, 8, 2176, 128), dtype)
    text = lowered_for_cuda(gather_path, cache, cache, Shape((2,), int), Shape((2, steps), int), "pallas")
    assert "triton" in text and "output_operand_aliases" in text


def test_a_whole_round_uses_both_kernels():
    decoder = decoder_for("eagle").replace(kernel="pallas")
    text = lowered_for_cuda(jax.jit(jspec.step), decoder, jspec.start(decoder, [[2, 3]], ENDLESS))
    assert text.count("xla.gpu.triton") >= 2 and 'name = "gather_path"' in text and 'name = "tree_attention"' in text
