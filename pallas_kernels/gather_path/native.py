"""The accept-path gather in C++: one call for all the pools."""

from collections.abc import Sequence

from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.gather_path import reference
from pallas_kernels.tree_attention.native import check_pages


def gather(pools: Sequence[Array], table: Array, prefix: Array, path: Array) -> list[Array]:
    if not native.can_run(*pools):
        return reference.gather(pools, table, prefix, path)
    for pool in pools:
        check_pages(pool, table, prefix, len(path))
    indices = native.integers(table, prefix, path)
    aliases = {len(indices) + index: index for index in range(len(pools))}
    return native.call("gather_path", list(map(native.like, pools)), *indices, *pools, aliases=aliases)
