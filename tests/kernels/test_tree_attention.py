from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.tree_attention import reference, tree_attention
from pallas_kernels.tree_attention.blocks import Blocks
from tests.support.kernels import BACK_ENDS, skip_unless_supported

# Queries, tree keys, query heads, KV heads, head size, slots, and each row's prefix.
CASES = {
    "plain step": (1, 1, 3, 1, 8, 70, [0, 69, 64]),
    "tree": (16, 16, 9, 3, 64, 150, [0, 64, 134]),
    "frontier": (4, 12, 4, 2, 32, 100, [1, 31, 88]),
    "512 nodes": (512, 512, 1, 1, 64, 600, [70]),
    "split prefix": (5, 5, 4, 1, 128, 1100, [3, 300, 1000]),
    "head size 80": (3, 3, 2, 1, 80, 320, [317]),
    "head size 96": (3, 3, 2, 1, 96, 320, [260]),
    "head size 256": (3, 3, 2, 1, 256, 320, [260]),
}


def random_case(length, nodes, heads, kv_heads, size, slots, prefix):
    rng, batch = np.random.default_rng(0), len(prefix)
    queries = rng.normal(size=(batch, length, heads, size))
    keys, values = rng.normal(size=(2, batch, kv_heads, slots, size))
    mask = (rng.random((batch, length, nodes)) < 0.4) | np.eye(length, nodes, nodes - length, dtype=bool)
    for row, start in enumerate(prefix):
        unseen = [*(start + np.flatnonzero(~mask[row].any(axis=0))), *range(start + nodes, slots)]
        keys[row, :, unseen] = values[row, :, unseen] = np.nan
    return queries, keys, values, np.array(prefix, np.int32), mask


def one_query_at_a_time(queries, keys, values, prefix, mask, window=0, sinks=None):
    out, group = np.zeros(queries.shape), queries.shape[2] // keys.shape[1]
    for row, token, head in np.ndindex(*queries.shape[:3]):
        seen = [*range(prefix[row]), *(prefix[row] + np.flatnonzero(mask[row, token]))][-window:]
        weights = np.exp(keys[row, head // group, seen] @ queries[row, token, head] / np.sqrt(queries.shape[-1]))
        sunk = 0 if sinks is None else np.exp(sinks[row, head])
        out[row, token, head] = weights @ values[row, head // group, seen] / (weights.sum() + sunk)
    return out


def check(case, dtype, attend):
    inputs = random_case(*case)
    queries, cache = jnp.asarray(inputs[0], dtype), jnp.asarray(np.stack(inputs[1:3], axis=2), dtype)
    out = attend(queries, cache, *inputs[3:])
    assert out.dtype == dtype
    tolerance = {"float32": 2e-5, "bfloat16": 4e-2}[dtype]
    np.testing.assert_allclose(np.asarray(out, np.float32), one_query_at_a_time(*inputs), atol=tolerance)


@pytest.mark.parametrize(("kernel", "dtype"), [*BACK_ENDS, ("reference", "float32"), ("reference", "bfloat16")])
@pytest.mark.parametrize("case", CASES)
def test_equals_attention_computed_one_query_at_a_time(case, kernel, dtype, capfd):
    shape = list(CASES[case])
    shape[4] = max(shape[4], 64 * (kernel == "mosaic"))
    skip_unless_supported(kernel.replace("reference", "xla"), shape[4], dtype)
    check(shape, dtype, jax.jit(reference.attend) if kernel == "reference" else partial(tree_attention, kernel=kernel))
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("kernel", "blocks"),
    [
        ("pallas", Blocks(rows=128, keys=128, splits=3, stages=3)),
        ("pallas", Blocks(rows=16, keys=32, splits=16, stages=1)),
        ("mosaic", Blocks(rows=64, keys=64, splits=1, stages=4)),
        ("mosaic", Blocks(rows=64, keys=64, splits=3, stages=1)),
    ],
)
def test_blocks_change_no_result(kernel, blocks):
    skip_unless_supported(kernel, 64, "bfloat16")
    check((9, 9, 3, 1, 64, 448, [127, 439]), "bfloat16", partial(tree_attention, kernel=kernel, blocks=blocks))


@pytest.mark.parametrize(("kernel", "dtype"), [*BACK_ENDS[::2], ("reference", "float32")])
@pytest.mark.parametrize(("window", "slots"), [(5, 64), (300, 320)])
def test_a_window_follows_each_nodes_path_round_a_ring_and_a_sink_counts_once(window, slots, kernel, dtype, capfd):
    skip_unless_supported(kernel.replace("reference", "xla"), 64, dtype)
    queries, keys, values, prefix, mask = random_case(20, 20, 4, 2, 64, 1000, [2, 315, 950])
    mask &= np.tri(20, dtype=bool)
    sinks, ring = np.random.default_rng(1).normal(2, 2, (3, 4)), np.full((3, 2, 2, slots, 64), np.nan)
    for row, start in enumerate(prefix):
        for slot in range(start + 20):
            ring[row, :, :, slot % slots] = np.stack([keys[row, :, slot], values[row, :, slot]], axis=1)
    attend = (
        jax.jit(reference.attend, static_argnames="window")
        if kernel == "reference"
        else partial(tree_attention, kernel=kernel)
    )
    ring = jnp.asarray(ring, dtype)
    out = attend(jnp.asarray(queries, dtype), ring, prefix, mask, window=window, sinks=jnp.asarray(sinks))
    expected = one_query_at_a_time(queries, keys, values, prefix, mask, window, sinks)
    np.testing.assert_allclose(np.asarray(out, np.float32), expected, atol=2e-5 if dtype == "float32" else 4e-2)
    assert "RACE" not in capfd.readouterr().out
