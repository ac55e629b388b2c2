import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common import PAGE
from pallas_kernels.gather_path import gather_paths
from tests.support.kernels import BACK_ENDS, in_pages, skip_unless_supported


@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS)
@pytest.mark.parametrize(
    ("path", "prefix", "layers", "width", "groups"),
    [
        ([[0, 2, 3], [0, 1, 2]], [0, 24], 9, 128, 1),  # Slot 2 is both read and written.
        # Paths are padded with the root, which would here be written past the table.
        ([[0, 5, 9, 0, 0], [0, 0, 0, 0, 0]], [60, 2 * PAGE - 2], 2, 160, 2),
        ([[0, 1, 3, 4, 6, 7, 8, 9, 10, 12], [0, 3, 6, 9, 12, 13, 14, 15, 0, 0]], [59, 56], 1, 576, 1),
    ],
)
def test_moves_the_path_between_pages_and_nothing_else(path, prefix, layers, width, groups, dtype, kernel, capfd):
    skip_unless_supported(kernel, 64, dtype)
    slots = np.random.default_rng(0).integers(0, 100, (layers, 2, 1, 2 * PAGE, width))
    expected = slots.copy()
    for row, nodes in enumerate(path):
        for step, node in enumerate(nodes[: 2 * PAGE - prefix[row]]):
            expected[:, row, :, prefix[row] + step] = slots[:, row, :, prefix[row] + node]
    pools, (table, *_) = zip(*(in_pages(layer, groups) for layer in slots), strict=True)
    moved = gather_paths(tuple(jnp.asarray(pools, dtype)), table, jnp.array(prefix), jnp.array(path), kernel)
    np.testing.assert_array_equal(np.array(moved, np.float32), [in_pages(layer, groups)[0] for layer in expected])
    assert "RACE" not in capfd.readouterr().out
