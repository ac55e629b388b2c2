from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common import PAGE, HeadShape
from pallas_kernels.tree_attention import reference, tree_attention
from pallas_kernels.tree_attention.blocks import Blocks
from pallas_kernels.tree_attention.layout import Options
from tests.support.kernels import BACK_ENDS, in_pages, skip_unless_supported

plain = HeadShape.plain
# Queries, tree keys, the heads, pages for a row, and each row's prefix.
CASES = {
    "plain step": (1, 1, plain(3, 1, 8), 2, [0, 127, 64]),
    "tree": (16, 16, plain(9, 3, 64), 3, [0, 64, 134]),
    "frontier": (4, 12, plain(4, 2, 32), 2, [1, 31, 88, 60]),
    "512 nodes": (512, 512, plain(1, 1, 64), 10, [70]),
    "split prefix": (5, 5, plain(4, 1, 128), 17, [3, 300, 1000]),
    "head size 80": (3, 3, plain(2, 1, 80), 5, [317]),
    "head size 96": (3, 3, plain(2, 1, 96), 5, [260]),
    "head size 256": (3, 3, plain(2, 1, 256), 5, [260]),
    "head size 512": (3, 3, plain(2, 1, 512), 3, [130]),
    "latent": (3, 3, HeadShape(20, 1, 576, 512, 576), 3, [130]),
    "small latent": (3, 3, HeadShape(2, 1, 28, 20, 28), 2, [70]),
    "smaller values": (3, 3, HeadShape(2, 1, 96, 64, 160), 2, [70]),
}


def random_case(length, nodes, shape, pages, prefix):
    rng, batch = np.random.default_rng(0), len(prefix)
    queries = rng.normal(size=(batch, length, shape.heads, shape.key_size))
    slots = rng.normal(size=(batch, shape.kv_heads, pages * PAGE, shape.width))
    mask = (rng.random((batch, length, nodes)) < 0.4) | np.eye(length, nodes, nodes - length, dtype=bool)
    return queries, slots, np.array(prefix, np.int32), mask


def one_query_at_a_time(queries, slots, prefix, mask, options, sinks):
    """The output, and which slots of each row some query sees."""
    out, is_seen = np.zeros((*queries.shape[:3], options.value_size)), np.zeros(slots.shape[:3], bool)
    for row, token, head in np.ndindex(*queries.shape[:3]):
        seen = [*range(prefix[row]), *(prefix[row] + np.flatnonzero(mask[row, token]))]
        seen = sorted({*seen[: options.keep_first], *seen[-options.window :]})
        is_seen[row, :, seen], own = True, slots[row, head // (queries.shape[2] // slots.shape[1]), seen]
        weights = np.exp(own[:, : queries.shape[-1]] @ queries[row, token, head] * options.scale)
        sunk = 0 if sinks is None else np.exp(sinks[row, head])
        out[row, token, head] = weights @ own[:, -options.value_size :] / (weights.sum() + sunk)
    return out, is_seen


def check(inputs, options, kernel, dtype, sinks=None, **more):
    queries, slots, prefix, mask = inputs
    skip_unless_supported(kernel.replace("reference", "xla"), queries.shape[-1], dtype)
    expected, is_seen = one_query_at_a_time(*inputs, options, sinks)
    pool, table = in_pages(np.where(is_seen[..., None], slots, np.nan), groups=2 - len(prefix) % 2)
    is_dense = kernel == "reference"
    attend = jax.jit(reference.attend, static_argnums=5) if is_dense else partial(tree_attention, kernel=kernel, **more)
    out = attend(
        jnp.asarray(queries, dtype), jnp.asarray(pool, dtype), table, prefix, mask, options=options, sinks=sinks
    )
    assert out.dtype == dtype
    np.testing.assert_allclose(np.asarray(out, np.float32), expected, atol={"float32": 2e-5, "bfloat16": 4e-2}[dtype])


def offered(case, kernel, dtype):
    """Mosaic GPU takes the smallest plain heads at a size of 64."""
    size = CASES[case][2].key_size
    return {"mosaic": case != "small latent", "pallas": size <= 256 or dtype == "bfloat16"}.get(kernel, True)


EVERY_WAY = [*BACK_ENDS, ("reference", "float32"), ("reference", "bfloat16")]


@pytest.mark.parametrize(
    ("case", "kernel", "dtype"), [(c, *way) for c in CASES for way in EVERY_WAY if offered(c, *way)]
)
def test_equals_attention_computed_one_query_at_a_time(case, kernel, dtype, capfd):
    length, nodes, shape, *rest = CASES[case]
    shape = plain(*shape[:2], 64) if kernel == "mosaic" and shape.key_size < 64 else shape
    options = Options(0.9 * shape.key_size**-0.5, shape.value_size)
    check(random_case(length, nodes, shape, *rest), options, kernel, dtype)
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("kernel", "blocks"),
    [
        ("pallas", Blocks(rows=128, keys=128, splits=3, stages=3)),  # A stored tuning may have more keys than a page.
        ("pallas", Blocks(rows=16, keys=32, splits=16, stages=1)),
        ("mosaic", Blocks(rows=64, keys=64, splits=1, stages=4)),
        ("mosaic", Blocks(rows=64, keys=64, splits=3, stages=1)),
    ],
)
def test_blocks_change_no_result(kernel, blocks):
    check(random_case(9, 9, plain(3, 1, 64), 7, [127, 439]), Options(1 / 8, 64), kernel, "bfloat16", blocks=blocks)


@pytest.mark.parametrize(("kernel", "dtype"), [*BACK_ENDS[::2], ("reference", "float32")])
@pytest.mark.parametrize(("window", "keep_first"), [(5, 0), (5, 4), (300, 70)])
def test_a_window_and_the_first_tokens_follow_each_nodes_path_and_a_sink_counts_once(
    window, keep_first, kernel, dtype, capfd
):
    *inputs, mask = random_case(20, 20, plain(4, 2, 64), 16, [2, 380, 950])
    sinks = np.random.default_rng(1).normal(2, 2, (3, 4))
    check((*inputs, mask & np.tri(20, dtype=bool)), Options(1 / 8, 64, window, keep_first), kernel, dtype, sinks)
    assert "RACE" not in capfd.readouterr().out
