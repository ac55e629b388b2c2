import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.evaluation.audit import check_tree
from tests.support.decoding import Scripted, row_paths
from tests.support.models import make_drafter

VOCAB, SHAPE = 7, jspec.TreeShape(4, 3, 9)
TABLE = np.asarray(jax.nn.log_softmax(2 * np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype("f4")))


class Rule(jspec.Growth):
    """It rewards depth, so a child would outrank its parent, and rules out the token 0."""

    def priority(self, candidates, shape):
        step = candidates.log_probs - 0.3 * candidates.ranks + 0.2 * candidates.depth
        return jnp.where(candidates.tokens == 0, -jnp.inf, candidates.parent_priority + step)


def grown(rule, root):
    def expand(carry, frontier):
        return jspec.Choices(jnp.asarray(TABLE)[frontier.tokens], jnp.arange(VOCAB)), carry

    first = jspec.Choices(TABLE[root][None, None], jnp.arange(VOCAB))
    return jspec.grow(None, SHAPE, None, np.array([root]), first, expand, None, growth=rule)[0]


def slowly(root):
    def ranked(nodes):
        return sorted(nodes, key=lambda node: -node[0])

    pool, frontier = [], [(0.0, (root,))]
    for depth in range(1, SHAPE.depth + 1):
        level = []
        for above, path in frontier:
            for rank, token in enumerate(np.argsort(-TABLE[path[-1]])[: SHAPE.width].tolist()):
                priority = above + TABLE[path[-1], token] - 0.3 * rank + 0.2 * depth
                level += [(priority if depth == 1 else min(priority, above), (*path, token))] if token else []
        pool, frontier = pool + level, ranked(level)[: SHAPE.width]
    return {(root,), *(path for _, path in ranked(pool)[: SHAPE.nodes - 1])}


def test_a_rule_gives_the_tree_of_a_slow_search():
    for root in range(VOCAB):
        tree = grown(Rule(), root)
        assert row_paths(tree) == slowly(root)
        check_tree(jax.tree.map(lambda array: np.asarray(array[0]), tree), root, SHAPE, VOCAB)
    assert row_paths(grown(Rule(), 1)) != row_paths(grown(jspec.Beam(), 1))


def test_a_rule_reaches_each_part_of_a_merge_and_leaves_the_original_alone(target):
    merged, rule = make_drafter("eagle+ngram", target), Rule()
    changed = jspec.build_decoder(target, merged, growth=rule).drafter
    assert [one.growth for one in (changed, *changed.parts)] == [rule] * 3
    assert all(type(one.growth) is jspec.Beam for one in (merged, *merged.parts))
    with pytest.raises(jspec.JspecError, match="Scripted takes no growth rule"):
        jspec.build_decoder(target, Scripted([]), growth=rule)


@pytest.mark.slow
def test_a_rule_that_looks_at_tokens_does_not_bias_sampled_trees():
    assert jspec.audit("model", "rejection", growth=Rule())
