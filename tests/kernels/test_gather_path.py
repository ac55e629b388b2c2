import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gather_path import gather_paths
from tests.support.kernels import BACK_ENDS, skip_unless_supported


@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS)
@pytest.mark.parametrize(
    ("path", "layers", "size"),
    [
        ([[0, 2, 3], [0, 1, 2]], 9, 64),  # Slot 2 is both read and written.
        ([[0, 5, 9, 0, 0], [0, 0, 0, 0, 0]], 2, 80),  # Paths are padded with the root.
        ([[0, 1, 3, 4, 6, 7, 8, 9, 10, 12], [0, 3, 6, 9, 12, 13, 14, 15, 0, 0]], 1, 256),
    ],
)
def test_moves_the_path_and_nothing_else(path, layers, size, dtype, kernel, capfd):
    skip_unless_supported(kernel, size, dtype)
    caches = np.random.default_rng(0).integers(0, 100, (layers, 2, 1, 2, 40, size))
    prefix, expected = np.array([0, 24], np.int32), caches.copy()
    for row, nodes in enumerate(path):
        for step, node in enumerate(nodes):
            expected[:, row, :, :, prefix[row] + step] = caches[:, row, :, :, prefix[row] + node]
    moved = gather_paths(tuple(jnp.asarray(caches, dtype)), prefix, jnp.array(path), kernel)
    np.testing.assert_array_equal(np.array(moved, np.float32), expected)
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(("kernel", "dtype"), BACK_ENDS[::2])
def test_a_path_goes_round_the_end_of_a_ring(kernel, dtype):
    skip_unless_supported(kernel, 64, dtype)
    ring = jnp.broadcast_to(jnp.arange(64, dtype=dtype)[:, None], (1, 1, 2, 64, 64))
    (moved,) = gather_paths((ring,), np.array([190], np.int32), np.array([[0, 3, 4, 9]], np.int32), kernel, ring=True)
    assert moved[0, 0, 1, :, 5].tolist() == [2, 7, *range(2, 63), 1]
