import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.tree_attention import reference, tree_attention

# Queries, tree keys, query heads, KV heads, head size, slots, and each row's prefix.
CASES = {
    "plain step": (1, 1, 3, 1, 16, 70, [0, 69, 64]),
    "tree": (16, 16, 9, 3, 64, 150, [0, 64, 134]),
    "frontier": (4, 12, 4, 2, 32, 100, [1, 31, 88]),
    "128 nodes": (128, 128, 2, 2, 128, 200, [70]),
    "split prefix": (5, 5, 4, 1, 16, 1100, [3, 1000]),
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


def one_query_at_a_time(queries, keys, values, prefix, mask):
    out, group = np.zeros(queries.shape), queries.shape[2] // keys.shape[1]
    for row, token, head in np.ndindex(*queries.shape[:3]):
        seen = [*range(prefix[row]), *(prefix[row] + np.flatnonzero(mask[row, token]))]
        weights = np.exp(keys[row, head // group, seen] @ queries[row, token, head] / np.sqrt(queries.shape[-1]))
        out[row, token, head] = weights @ values[row, head // group, seen] / weights.sum()
    return out


@pytest.mark.parametrize("back_end", ["reference", "xla", "pallas"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 4e-2)])
@pytest.mark.parametrize("case", CASES)
def test_equals_attention_computed_one_query_at_a_time(case, dtype, tolerance, back_end):
    inputs = random_case(*CASES[case])
    operands = *(jnp.asarray(array, dtype) for array in inputs[:3]), *inputs[3:]
    out = reference.attend(*operands) if back_end == "reference" else tree_attention(*operands, back_end)
    assert out.dtype == dtype
    np.testing.assert_allclose(np.asarray(out, np.float32), one_query_at_a_time(*inputs), atol=tolerance)
