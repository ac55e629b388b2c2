"""Each C++ operation against its reference: through XLA, and each vector path under sanitisers or an emulator."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import native
from pallas_kernels.common import PAGE
from pallas_kernels.gather_path import native as gather_path
from pallas_kernels.grouped_product import native as grouped_product
from pallas_kernels.product import native as product
from pallas_kernels.span_attention import native as span_attention
from pallas_kernels.span_attention import reference as span_reference
from pallas_kernels.tokenwise import native as tokenwise
from pallas_kernels.top_k import native as top_k
from pallas_kernels.top_k import reference as top_k_reference
from pallas_kernels.tree_attention import native as tree_attention
from pallas_kernels.tree_attention import reference as attention_reference
from pallas_kernels.tree_attention.layout import Options, visible_in_cache
from tests.support.native_paths import call_on

PATHS = [pytest.param(path, marks=pytest.mark.slow) for path in ("portable", "avx2", "avx512", "neon")]


@pytest.fixture(autouse=True, params=["through XLA", *PATHS])
def vector_path(request, monkeypatch):
    assert native.missing() is None
    if request.param != "through XLA":
        monkeypatch.setattr(native, "call", call_on(request.param))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def half_and_wide(*shape):
    narrow = normal(*shape, seed=1).astype(jnp.bfloat16)
    return narrow.view(np.uint16), narrow.astype(np.float32)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (5, 64, 16), (11, 77, 35), (103, 2900, 22)])
def test_product(rows, inputs, outputs):
    x, (half, wide) = normal(rows, inputs), half_and_wide(outputs, inputs)
    found = np.asarray(product.multiply(x, half))
    np.testing.assert_allclose(found, x.astype(float) @ wide.T, atol=2e-6 * inputs**0.5 * np.log2(2 * inputs))
    # The bits depend neither on how the weights are stored nor on the other rows.
    np.testing.assert_array_equal(product.multiply(x, wide), found)
    np.testing.assert_array_equal(product.multiply(x[-4:], half), found[-4:])


def test_a_nan_stays_in_its_row_or_column():
    x, weight = normal(11, 77), normal(35, 77, seed=1)
    x[3, 0] = weight[5, 0] = np.nan
    np.testing.assert_array_equal(np.isnan(product.multiply(x, weight)), np.isnan(x @ weight.T))


@pytest.mark.parametrize("used", [0, 3, 5])
def test_grouped_product(used):
    tiles, (half, wide), groups = normal(5, 7, 300), half_and_wide(3, 70, 300), np.int32([2, 2, 0, 1, 1])
    expected = np.einsum("tri,toi->tro", tiles.astype(float), wide[groups]) * (np.arange(5) < used)[:, None, None]
    for weights in (half, wide):
        np.testing.assert_allclose(grouped_product.product(tiles, weights, groups, np.int32(used)), expected, atol=1e-4)


def pages(batch, groups, heads, width, entries=4):
    """A pool in which each row has pages of its own, out of order."""
    per_group = batch // groups * entries
    table = np.stack([np.random.default_rng(group).permutation(per_group) for group in range(groups)])
    return normal(groups, per_group, heads, PAGE, width), table.reshape(batch, entries).astype(np.int32)


def slot_of(pool, table, row, slot):
    return pool[row // (len(table) // len(pool)), table[row, slot // PAGE], :, slot % PAGE]


# Queries, nodes, heads, KV heads, the key's size, a slot's width, the options, and whether there are sinks.
ATTENTION = {
    "one token": (1, 1, 9, 3, 64, 128, Options(0.125, 64), False),
    "a level of a tree": (3, 11, 2, 2, 5, 16, Options(0.3, 11), True),
    "latent": (7, 7, 5, 1, 24, 24, Options(0.2, 16), False),
    "a window": (40, 40, 4, 2, 8, 16, Options(1.5, 8, window=20), True),
    "kept first tokens": (9, 9, 2, 1, 8, 16, Options(0.4, 8, window=5, keep_first=70), False),
}


@cache
def attention_case(name):
    length, nodes, heads, kv_heads, size, width, options, has_sinks = ATTENTION[name]
    (pool, table), prefix = pages(4, 2, kv_heads, width), np.int32([0, 63, 130, 4 * PAGE - nodes])
    own = np.eye(length, nodes, nodes - length, dtype=bool)
    mask = own | (np.tri(length, nodes, nodes - length, dtype=bool) & (normal(4, length, nodes) > -0.5))
    operands = [
        normal(4, length, heads, size),
        pool,
        table,
        prefix,
        mask,
        options,
        normal(4, heads) if has_sinks else None,
    ]
    is_seen = np.any(jax.jit(visible_in_cache, static_argnums=(2, 3))(prefix, mask, 4 * PAGE, options), axis=1)
    for row, slot in np.argwhere(~np.asarray(is_seen)):
        slot_of(pool, table, row, slot)[:] = np.nan
    return operands, np.asarray(jax.jit(attention_reference.attend, static_argnums=5)(*operands))


@pytest.mark.parametrize("name", ATTENTION)
def test_tree_attention(name):
    operands, expected = attention_case(name)
    np.testing.assert_allclose(tree_attention.attend(*operands), expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("queries", "key_size", "value_size"), [(1, 1, 1), (37, 64, 64), (70, 21, 35)])
def test_span_attention(queries, key_size, value_size):
    rng, shapes = np.random.default_rng(0), [(queries, key_size), (150, key_size), (150, value_size)]
    last = np.stack([np.sort(rng.integers(0, 150, queries)), rng.integers(0, 150, queries)]).astype(np.int32)
    first = (last - rng.integers(0, 90, last.shape)).clip(0).astype(np.int32)
    operands = [*(normal(2, 3, *shape, seed=seed) / 2 for seed, shape in enumerate(shapes)), first, last]
    out, lse = jax.jit(span_reference.forward)(*operands)
    gradients_from = [*operands, np.asarray(lse), normal(*out.shape, seed=3), normal(*lse.shape)]
    found = *span_attention.forward(*operands), *span_attention.backward(*gradients_from)
    for one, other in zip(found, (out, lse, *jax.jit(span_reference.backward)(*gradients_from)), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)


@pytest.mark.parametrize(("key_size", "value_size", "width"), [(5, 3, 8), (8, 6, 8)])
def test_write(key_size, value_size, width):
    (pool, table), start = pages(4, 2, 3, width), np.int32([0, 62, 4 * PAGE - 2, 4 * PAGE])
    keys, values, expected = normal(4, 5, 3, key_size), normal(4, 5, 3, value_size), pool.copy()
    for row, token in np.argwhere(start[:, None] + np.arange(5) < 4 * PAGE):
        both = np.concatenate([keys[row, token], values[row, token]], axis=-1)
        slot_of(expected, table, row, start[row] + token)[:] = both[:, :width]
    np.testing.assert_array_equal(tree_attention.write(pool, table, keys, values, start), expected)


def test_gather():
    (pool, table), prefix = pages(4, 2, 3, 200), np.int32([0, 62, 100, 4 * PAGE - 2])
    pools, path = [pool, pool + 1, -pool], np.int32([[0, 2, 3, 7], [0, 1, 5, 0], [0, 0, 0, 0], [0, 1, 0, 0]])
    for found, before in zip(gather_path.gather(pools, table, prefix, path), pools, strict=True):
        expected = before.copy()
        for row, place in np.argwhere(prefix[:, None] + np.arange(4) < 4 * PAGE):
            source = slot_of(before, table, row, prefix[row] + path[row, place])
            slot_of(expected, table, row, prefix[row] + place)[:] = source
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("columns", "count"), [(3, 5), (2001, 10)])
def test_top_k(columns, count):
    logits = (normal(6, columns) * 20).round()  # With ties.
    logits[1, 1], logits[2, 0], logits[3, ::2], logits[4, :-1] = np.nan, np.inf, -np.inf, -np.inf
    (values, places), expected = (
        top_k.top_log_probs(logits, count),
        jax.jit(top_k_reference.top_log_probs, static_argnums=1)(logits, count),
    )
    np.testing.assert_allclose(values, expected[0], atol=1e-5)
    np.testing.assert_array_equal(places, expected[1])


@pytest.mark.parametrize("columns", [3, 2001])
def test_top_and_argmax(columns):
    values = (normal(2, 3, columns) * 2).round()  # With ties.
    values[0, 0], values[0, 1, -1], values[0, 2, ::2] = -np.inf, np.inf, -np.inf
    order = np.argsort(-values, kind="stable")[..., :3]
    best, places = top_k.top(values, 3)
    np.testing.assert_array_equal(places, order)
    np.testing.assert_array_equal(best, np.take_along_axis(values, order, axis=-1))
    values[1, 1, 0], order[1, 1, 0] = np.nan, columns - 1
    np.testing.assert_array_equal(top_k.argmax(values), order[..., 0])


@pytest.mark.parametrize("size", [6, 70])
def test_steps_between_products(size):
    x, weight, angles = normal(2, 2, 9, 3, size), normal(size), normal(2, 9, 1, size // 2)
    normed = weight * x / np.sqrt(np.mean(x.astype(float) ** 2, axis=-1, keepdims=True) + 0.1)
    np.testing.assert_allclose(tokenwise.rms_norm(x, weight, 0.1), normed, rtol=1e-6)
    turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
    found = tokenwise.rotate_halves(x, np.cos(angles), np.sin(angles))
    np.testing.assert_allclose(found, np.concatenate([turned.real, turned.imag], axis=-1), atol=1e-6)
    both = normal(700, 2, size) * np.float32([[30], [1]])
    gate, up = both.astype(float).swapaxes(0, 1)
    np.testing.assert_allclose(tokenwise.swiglu(both), gate / (1 + np.exp(-gate)) * up, rtol=1e-6, atol=1e-34)
