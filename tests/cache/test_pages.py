"""The paged cache against attention that is recomputed in NumPy from each path's own keys and values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jspec
from jspec import decode
from jspec.cache.keys_values import blank_keys_values
from jspec.cache.paging import copy_pages, join_pools, kept_window, page_bytes, split_pools, with_tables
from jspec.cache.pool import Pool
from jspec.core.sequences import Sequences
from pallas_kernels.common import PAGE
from pallas_kernels.tree_attention import reference
from pallas_kernels.tree_attention.layout import Options
from tests.support.decoding import decoder_for

HEADS, SIZE, NODES, PAGES = 4, 6, 40, 16


def attention(query, keys, values, window=0, keep_first=0):
    """[Hq, Dv] for one `query` [Hq, D] after a path with `keys` and `values` [S, Hkv, D]."""
    seen = [at for at in range(len(keys)) if not window or at < keep_first or at >= len(keys) - window]
    keys, values = (np.repeat(np.array(part)[seen], HEADS // len(part[0]), axis=1) for part in (keys, values))
    return np.einsum("hs,shd->hd", softmax(np.einsum("hd,shd->hs", query, keys) / SIZE**0.5, axis=1), values)


def one_round(cache, queries, keys, values, mask, path, count):
    attend = jspec.CachedAttention(cache, mask)
    mixed, pool = attend(0, queries, keys, values), attend.cache.layers[0]
    options = Options(SIZE**-0.5, pool.value_size, cache.windows[0], cache.keep_first)
    dense = reference.attend(queries, pool.pages, cache.table, cache.length, mask, options)
    cache = attend.cache.gather(path).advance(count)
    return cache, mixed, dense, cache.view(0).attend(queries[:, :1])


@pytest.mark.parametrize(
    ("kv_heads", "value_size", "width", "window", "keep_first"),
    [(2, 3, SIZE + 3, 0, 0), (1, 4, SIZE, 9, 70)],
    ids=["plain", "latent, with a window and kept tokens"],
)
def test_rows_on_shuffled_and_shared_pages_among_nan(kv_heads, value_size, width, window, keep_first):
    """Row 1 joins with row 0's first page, and row 2 stays idle."""
    rng, spec = np.random.default_rng(0), jspec.StateSpec(3, 6 * PAGE, pages=PAGES)
    pool = Pool.empty(spec, kv_heads, SIZE, value_size, width, "float32")
    cache = jspec.KVCache.of_entries(spec, 1, lambda *_: pool.replace(pages=pool.pages + np.nan), (window,))
    table, own = np.zeros((3, 6), np.int32), rng.permutation(np.arange(1, PAGES, dtype=np.int32))
    table[0], texts, run = own[:6], [[]], jax.jit(one_round)
    cache = cache.replace(table=table.copy(), keep_first=keep_first)
    for turn in range(11):
        if turn == 4:
            table[1], texts = [own[0], *own[6:11]], [texts[0], texts[0][:PAGE]]
            cache = cache.replace(table=table, length=np.array([len(texts[0]), PAGE, 0], np.int32))
        queries, both = rng.normal(size=(3, NODES, HEADS, SIZE)), rng.normal(size=(3, NODES, kv_heads, width))
        paths = [[0]]
        for node in range(1, NODES):
            paths.append([*paths[node - 1 if turn % 3 < 2 else rng.integers(node)], node])
        mask = np.tile([[node in path for node in range(NODES)] for path in paths], (3, 1, 1))
        count = np.array([len(paths[-1]), len(paths[-1]) // 2 * (turn >= 4), 0], np.int32)
        path = np.tile(np.pad(paths[-1], (0, NODES - len(paths[-1]))), (3, 1))
        cache, *found, viewed = run(cache, queries, both[..., :SIZE], both[..., -value_size:], mask, path, count)
        for row, text in enumerate(texts):

            def expected(query, slots):
                return attention(
                    query, np.array(slots)[..., :SIZE], np.array(slots)[..., -value_size:], window, keep_first
                )

            wanted = [expected(queries[row, path[-1]], [*text, *both[row, path]]) for path in paths]
            np.testing.assert_allclose(np.array(found)[:, row], [wanted] * 2, atol=1e-5)
            text += list(both[row, paths[-1][: count[row]]])
            np.testing.assert_allclose(viewed[row, 0], expected(queries[row, 0], text), atol=1e-5)
    assert len(texts[0]) > 5 * PAGE
    assert np.isnan(cache.layers[0].pages[0, own[11:]]).all()


@pytest.mark.parametrize(("window", "longest_pass"), [(0, None), (5, None), (5, 4)])
def test_a_view_shows_the_final_tokens_in_the_window(window, longest_pass):
    """Each key is its token's position. In the last case one page is a ring, which the second row has gone round."""
    spec, lengths = jspec.StateSpec(2, 128, longest_pass=longest_pass), [3, 66]
    cache = jspec.KVCache.of_entries(spec, 1, lambda _, spec: blank_keys_values(spec, 1, 1, "float32"), (window,))
    pages = np.full(cache.layers[0].pages.shape, np.nan, np.float32)
    assert pages.shape[1] == (1 if longest_pass else 2)
    for row, length in enumerate(lengths):
        for position in range(length + 4):  # The last four are scratch.
            pages[row, position // PAGE % pages.shape[1], :, position % PAGE] = position
    view = cache.replace(layers=(cache.layers[0].replace(pages=pages),), length=np.array(lengths)).view(0)
    keys, visible = jax.device_get(jax.jit(lambda view: (view.keys, view.visible))(view))
    for row, length in enumerate(lengths):
        assert keys[row, visible[row]].ravel().tolist() == list(range(length))[-window:]


def test_an_engine_finds_every_pool_and_table_in_a_state():
    def state_of(batch):
        spec = jspec.StateSpec(batch, 256, longest_pass=8, pages=5, window_pages=3)
        target = jspec.KVCache.of_entries(spec, 2, lambda _, spec: blank_keys_values(spec, 2, 4, "float32"), (0, 7))
        return target, {"cache": jspec.KVCache.empty(spec, 1, 1, 4, "bfloat16"), "own": jnp.zeros(batch)}

    rows, pools = split_pools(jax.eval_shape(lambda: state_of(6)))
    assert {leaf.shape[0] for leaf in jax.tree.leaves(rows)} == {6}
    assert [pool.shape[:2] for pool in pools.full + pools.windowed] == [(1, 5), (1, 5), (1, 3)]
    assert [page_bytes(pools.full), page_bytes(pools.windowed)] == [PAGE * (64 + 16), PAGE * 64]
    assert (kept_window(rows), kept_window(rows[1])) == (7, 0)
    one_row = jax.eval_shape(lambda: state_of(1))
    assert jax.tree.flatten(join_pools(split_pools(one_row)[0], pools)) == jax.tree.flatten(one_row)
    target, drafter = with_tables(rows, "full", "windowed")
    assert (target.table, target.window_table) == ("full", "windowed")
    assert (drafter["cache"].table, drafter["cache"].window_table) == ("full", None)


def test_pages_are_copied_within_their_own_group():
    pool = np.arange(8).reshape(2, 4, 1, 1, 1)
    (copied,) = jax.jit(copy_pages)([pool], np.array([[1, 2], [3, 0]]), np.array([[2, 3], [1, 0]]))
    assert copied.ravel().tolist() == [0, 1, 1, 2, 4, 7, 6, 7]


def test_a_round_copies_no_pool():
    """Under the kernel "xla". Whatever a compiled round needs beside its arguments is less than its smallest pool."""
    decoder = decoder_for("eagle", coupled=False).replace(kernel="xla")
    sequences = Sequences.of([3], jspec.Settings(), 64, 0, 0)
    state = jax.eval_shape(partial(decode.allocate, pages=4096), decoder, sequences)
    memory = decode.run_rounds.lower(decoder, state, 2, capacity=2).compile().memory_analysis()
    assert memory.temp_size_in_bytes < min(4 * pool.size for pool in split_pools(state)[1].full)
