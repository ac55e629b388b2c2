import jax
import jax.numpy as jnp
import numpy as np

import jspec
from tests.support.decoding import greedy_context, row_paths


class Chain(jspec.Drafter):
    def __init__(self, tokens, chances, taps=()):
        self.tokens, self.chances, self.taps = tokens, chances, taps

    def init(self, spec):
        return jnp.zeros(spec.batch)

    def observe(self, state, commit):
        return commit.features

    def propose(self, key, state, shape, sampling):
        return jspec.Tree.chain(jnp.array([self.tokens])).replace(scores=jnp.log(jnp.array([self.chances]))), state


def test_duplicates_are_joined_and_the_likeliest_nodes_fill_the_budget():
    merged = jspec.MergedDrafter(Chain((0, 1, 2, 3), (1, 0.5, 0.4, 0.1)), Chain((0, 1, 7, 8), (1, 0.6, 0.3, 0.2)))
    state = merged.init(jspec.StateSpec(1, 8))
    tree, _ = jax.jit(merged.propose, static_argnums=2)(
        np.zeros((1, 2), np.uint32), state, jspec.TreeShape(3, 2, 5), greedy_context()
    )
    assert row_paths(tree) == {(0,), (0, 1), (0, 1, 2), (0, 1, 7), (0, 1, 7, 8)}
    np.testing.assert_allclose(np.exp(tree.scores[0]), [1, 0.8, 0.4, 0.3, 0.2], rtol=1e-5)


def test_each_part_observes_its_own_taps():
    merged = jspec.MergedDrafter(Chain((), (), taps=(3, 1)), Chain((), (), taps=(2, 3)))
    commit = jspec.Commit(None, jnp.array([[merged.taps]]), None, None)
    assert [seen.ravel().tolist() for seen in merged.observe((None, None), commit)] == [[3, 1], [2, 3]]
