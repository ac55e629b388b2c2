import jax
import numpy as np
import pytest

import jspec
from jspec.heads.eagle_drafter import LONG_COMMIT
from tests.support.models import VOCAB, random_head


@pytest.mark.parametrize("arch", ["eagle3", "eagle1"])
def test_a_long_commit_is_observed_as_its_tokens_are_one_by_one(target, arch):
    drafter, rng = jspec.EagleDrafter(random_head(target, arch)), np.random.default_rng(0)
    counts, rows = np.array([0, 1, 7, LONG_COMMIT]), np.arange(4)
    tokens = rng.integers(0, VOCAB, (4, LONG_COMMIT + 1))
    features = rng.standard_normal((4, LONG_COMMIT, len(drafter.taps) * target.hidden_size), np.float32)
    observe = jax.jit(drafter.observe)

    def observe_one(state, at, count):
        commit = jspec.Commit(tokens[:, [at]], features[:, [at]], tokens[:, at + 1], count.astype(np.int32))
        return observe(state, commit)

    stepwise = start = observe_one(drafter.init(jspec.StateSpec(4, 32)), 5, np.ones(4))
    for at in range(LONG_COMMIT):
        stepwise = observe_one(stepwise, at, at < counts)
    whole = observe(start, jspec.Commit(tokens[:, :-1], features, tokens[rows, counts], counts))

    np.testing.assert_array_equal(whole.cache.length, counts + 1)
    np.testing.assert_allclose(whole.hidden, stepwise.hidden, atol=1e-4)
    real = (np.arange(whole.cache.keys[0].shape[2]) <= counts[:, None])[:, None, :, None]
    for found, expected in zip(*(state.cache.keys + state.cache.values for state in (whole, stepwise)), strict=True):
        np.testing.assert_allclose(found * real, expected * real, atol=1e-4)
