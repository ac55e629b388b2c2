import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.common.pytrees import take_rows
from jspec.evaluation.audit_checks import check_tree
from tests.support.decoding import RewardsDepth, Scripted, greedy_context, likeliest_paths, row_paths
from tests.support.models import make_drafter

VOCAB, SHAPE = 7, jspec.TreeShape(4, 3, 9)
TABLE = np.asarray(jax.nn.log_softmax(2 * np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype("f4")))


@partial(jax.jit, static_argnums=(0, 1, 3))
def grown(rule, shape=SHAPE, table=TABLE, form="loops"):
    """A tree from each token."""

    def expand(carry, frontier):
        return jspec.Choices(jnp.asarray(table)[frontier.tokens], jnp.arange(VOCAB)), carry

    roots = np.arange(VOCAB)
    first = jspec.Choices(table[roots][:, None], jnp.arange(VOCAB))
    return jspec.grow(None, shape.for_drafters(), greedy_context(VOCAB, form), roots, first, expand, None, growth=rule)[
        0
    ]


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
    trees = jax.device_get(grown(RewardsDepth()))
    for root in range(VOCAB):
        assert row_paths(trees, root) == slowly(root)
        check_tree(take_rows(trees, root), root, SHAPE, VOCAB)
    assert row_paths(trees, 1) != row_paths(grown(jspec.Beam()), 1)


def test_a_rule_reaches_each_part_of_a_merge_and_leaves_the_original_alone(target):
    merged, rule = make_drafter("eagle+ngram", target), RewardsDepth()
    changed = jspec.build_decoder(target, merged, growth=rule).drafter
    assert [one.growth for one in (changed, *changed.parts)] == [rule] * 3
    assert all(type(one.growth) is jspec.Beam for one in (merged, *merged.parts))
    with pytest.raises(jspec.JspecError, match="Scripted takes no growth rule"):
        jspec.build_decoder(target, Scripted([]), growth=rule)


@pytest.mark.parametrize("form", ["loops", "unrolled"])
@pytest.mark.parametrize("bounds", [(9, 2, 24), (3, 6, 40), (5, 1, 6)])
def test_best_first_is_a_search_with_a_heap(bounds, form):
    rule, rng = jspec.BestFirst(), np.random.default_rng(0)
    shape = rule.shape(*bounds)
    for sharpness in np.linspace(0.2, 4, 12):
        table = np.asarray(jax.nn.log_softmax(sharpness * rng.normal(size=(VOCAB, VOCAB)).astype("f4")))
        trees = grown(rule, shape, table, form)
        for root in range(VOCAB):
            expected = likeliest_paths(
                root, lambda path, table=table: (range(VOCAB), table[path[-1]].astype(float)), shape
            )
            ours, theirs = (
                sorted(table[path[:-1], path[1:]].sum() for path in one) for one in (row_paths(trees, root), expected)
            )
            np.testing.assert_allclose(ours, theirs, atol=1e-4)  # Paths with the same steps in another order tie.


def test_a_fixed_tree_has_its_paths_whatever_the_scores():
    wanted = [[0], [1], [2], [2, 0], [2, 1], [0, 0], [2, 1, 0], [2, 1, 0, 0]]
    rule = jspec.FixedShape(jspec.FixedConfig(str(wanted)))
    trees = grown(rule, rule.shape(None, None, None))
    for root in range(VOCAB):
        ranks = [
            [np.argsort(-TABLE[a]).tolist().index(b) for a, b in itertools.pairwise(path)]
            for path in row_paths(trees, root)
        ]
        assert sorted(ranks) == sorted([[], *wanted])
    usual = jspec.FixedShape()
    assert np.asarray(grown(usual, usual.shape(4, 3, 14)).valid).all()
    for paths, message in (("[[0,0]]", "needs its parent"), ("[[1]]", "elder sibling"), ("[0]", "lists of ranks")):
        with pytest.raises(jspec.JspecError, match=message):
            jspec.FixedShape(jspec.FixedConfig(paths))
    with pytest.raises(jspec.JspecError, match="These paths need depth 4, not 2"):
        rule.shape(2, None, None)
