"""Other implementations of tree attention, each at its best: masks and layouts are made outside the timing."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.checks.tuning import median_seconds
from pallas_kernels.common import PAGE
from pallas_kernels.tree_attention.layout import by_row, visible_slots


def dense_mask(workload):
    """Every row of a workload has the same one."""
    return visible_slots(workload.prefix[0], workload.mask[0], workload.table.shape[1] * PAGE)


def dense_caches(workload):
    """Keys and values [B, Hkv, S, D] for each call. The peers are spared the page table."""
    return [tuple(jnp.split(by_row(pool, workload.table), 2, axis=-1)) for pool in workload.pools]


def cudnn(workload, fold):
    """With `fold`, the query heads that share a key head count as more queries. A CPU runs XLA's version."""
    batch, nodes, heads, size = workload.queries.shape
    group = heads // workload.pools[0].shape[2]
    implementation = "xla" if jax.default_backend() == "cpu" else "cudnn"

    def attend(queries, cache, _table, _prefix, mask, options):
        keys, values = cache
        if not fold:
            return jax.nn.dot_product_attention(queries, keys, values, mask=mask, implementation=implementation)
        folded = queries.reshape(batch, nodes, -1, group, size).swapaxes(2, 3).reshape(batch, nodes * group, -1, size)
        out = jax.nn.dot_product_attention(folded, keys, values, mask=mask, implementation=implementation)
        return out.reshape(batch, nodes, group, -1, size).swapaxes(2, 3).reshape(queries.shape)

    caches = [tuple(half.swapaxes(1, 2) for half in cache) for cache in dense_caches(workload)]
    mask = jnp.repeat(dense_mask(workload), group if fold else 1, axis=0)[None, None]
    return replace(workload, pools=caches, mask=mask).measure(attend)


def flex(workload):
    """Compiled, and replayed as a CUDA graph so that Python's overhead does not count. A CPU runs it eagerly."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    on_gpu = jax.default_backend() != "cpu"
    visible, queries = torch.from_dlpack(dense_mask(workload)), torch.from_dlpack(workload.queries).transpose(1, 2)
    caches = [tuple(map(torch.from_dlpack, cache)) for cache in dense_caches(workload)]
    padded = torch.nn.functional.pad(visible, (0, 128, 0, 128))  # The mask is read in whole blocks.
    blocks = create_block_mask(lambda b, h, q, k: padded[q, k], None, None, *visible.shape, device=visible.device)
    torch.compiler.reset()  # Past a few shapes it would stop compiling, without a word.
    attend = torch.compile(flex_attention, dynamic=False) if on_gpu else flex_attention

    def in_a_row():
        return [attend(queries, keys, values, block_mask=blocks, enable_gqa=True) for keys, values in caches]

    run, first = in_a_row, in_a_row()[0]
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            in_a_row()

        def run():
            graph.replay()
            torch.cuda.synchronize()

    return median_seconds(lambda: run() and None) / len(caches), np.asarray(first.transpose(1, 2).float().cpu())
