from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.back_ends import unmet_need
from pallas_kernels.common import PAGE


def skip_unless_supported(kernel, head_size, dtype):
    if need := unmet_need(kernel, head_size, dtype):
        pytest.skip(f"{kernel} needs {need}; `make test-cuda` has a JAX that is new enough")


# Mosaic GPU takes only bfloat16.
BACK_ENDS = [
    *((kernel, dtype) for kernel in ("xla", "pallas") for dtype in ("float32", "bfloat16")),
    ("mosaic", "bfloat16"),
]


def in_pages(rows, groups=1):
    """A pool and its shuffled table, from each row's slots [B, Hkv, S, W]. One page of each group is spare, and NaN."""
    batch, heads, slots, width = rows.shape
    pages, rng = slots // PAGE, np.random.default_rng(1)
    own = batch // groups * pages
    table = np.stack([rng.permutation(own + 1)[:own] for _ in range(groups)]).reshape(batch, pages).astype(np.int32)
    pool = np.full((groups, own + 1, heads, PAGE, width), np.nan)
    for row in range(batch):
        pool[row // (batch // groups), table[row]] = rows[row].reshape(heads, pages, PAGE, width).swapaxes(0, 1)
    return pool, table


def described_target(mesh=None):
    """All that the choice of a kernel reads of a target."""
    layer = SimpleNamespace(heads=1, kv_heads=1, head_size=64)
    return SimpleNamespace(layer_config=layer, dtype=jnp.dtype("bfloat16"), mesh=mesh)
