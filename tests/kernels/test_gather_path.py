import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gather_path import gather_path
from tests.support.kernels import BACK_ENDS, skip_unless_supported


@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS)
@pytest.mark.parametrize(
    "path",
    [
        [[0, 2, 3], [0, 1, 2]],  # Slot 2 is both read and written.
        [[0, 5, 9, 0, 0], [0, 0, 0, 0, 0]],  # Paths are padded with the root.
        [[0, 1, 3, 4, 6, 7, 9, 10, 12], [0, 3, 6, 9, 12, 13, 14, 15, 0]],
    ],
)
def test_moves_the_path_and_nothing_else(path, dtype, kernel, capfd):
    skip_unless_supported(kernel, 64, dtype)
    caches = np.random.default_rng(0).integers(0, 100, (2, 2, 3, 40, 64))
    prefix, expected = np.array([0, 24], np.int32), caches.copy()
    for row, nodes in enumerate(path):
        for step, node in enumerate(nodes):
            expected[:, row, :, prefix[row] + step] = caches[:, row, :, prefix[row] + node]
    moved = gather_path(*jnp.asarray(caches, dtype), prefix, jnp.array(path), kernel)
    np.testing.assert_array_equal(np.array(moved, np.float32), expected)
    assert "RACE" not in capfd.readouterr().out
