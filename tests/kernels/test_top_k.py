import numpy as np
import pytest
from scipy.special import log_softmax

from pallas_kernels.top_k import top_log_probs
from tests.support.kernels import skip_unless_supported


@pytest.mark.parametrize("kernel", ["xla", "pallas"])
@pytest.mark.parametrize(("size", "count"), [(3, 5), (100, 1), (20_000, 4), (300, 40)])
def test_equals_a_stable_sort(size, count, kernel):
    skip_unless_supported(kernel, 64, "float32")
    logits = np.random.default_rng(0).normal(size=(2, 2, size)).astype(np.float32)
    logits[0, 1] = logits[0, 1].round()  # Ties, within and across the kernel's chunks.
    logits[1, 0, 2:] = -np.inf
    logits[1, 1, 1] = np.nan
    best, columns = map(np.asarray, top_log_probs(logits, count, kernel))

    log_probs = np.nan_to_num(log_softmax(logits, axis=-1), nan=-np.inf, neginf=-np.inf)
    log_probs = np.pad(log_probs, ((0, 0), (0, 0), (0, count)), constant_values=-np.inf)
    order = np.argsort(-log_probs, axis=-1, stable=True)[..., :count]
    np.testing.assert_allclose(best, np.take_along_axis(log_probs, order, axis=-1), atol=1e-5)
    np.testing.assert_array_equal(columns[best > -np.inf], order[best > -np.inf])
    assert 0 <= columns.min() <= columns.max() < size
