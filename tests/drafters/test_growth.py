import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.core.control_flow import control_flow
from jspec.drafters.growth import coupling
from jspec.evaluation.audit import check_tree
from tests.support.audits import short_audit
from tests.support.decoding import ENDLESS, Scripted, engine_for, likeliest_paths, row_paths
from tests.support.models import make_drafter, random_prompts

pytestmark = pytest.mark.usefixtures("one_batch_size")
VOCAB, SHAPE = 7, jspec.TreeShape(4, 3, 9)
TABLE = np.asarray(jax.nn.log_softmax(2 * np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype("f4")))


class Rule(jspec.Growth):
    """It rewards depth, so a child would outrank its parent, and rules out the token 0."""

    def priority(self, candidates, shape):
        step = candidates.log_probs - 0.3 * candidates.ranks + 0.2 * candidates.depth
        return jnp.where(candidates.tokens == 0, -jnp.inf, candidates.parent_priority + step)


def grown(rule, root, shape=SHAPE, table=TABLE):
    """From one root, or from several as a batch."""

    def expand(carry, frontier):
        return jspec.Choices(jnp.asarray(table)[frontier.tokens], jnp.arange(VOCAB)), carry

    roots = np.atleast_1d(root)
    first = jspec.Choices(table[roots][:, None], jnp.arange(VOCAB))
    return jspec.grow(None, shape.for_drafters(), None, roots, first, expand, None, growth=rule)[0]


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
def test_neither_a_rule_that_looks_at_tokens_nor_a_least_confidence_biases_sampled_trees(optimised):
    assert jspec.audit("model", "rejection", growth=Rule(), drafter_options={"min_confidence": 0.3})


@pytest.mark.parametrize("form", ["loops", "unrolled"])
@pytest.mark.parametrize("bounds", [(9, 2, 24), (3, 6, 40), (5, 1, 6)])
def test_best_first_is_a_search_with_a_heap(bounds, form):
    rule, rng = jspec.BestFirst(), np.random.default_rng(0)
    shape, search = rule.shape(*bounds), jax.jit(lambda table: grown(rule, np.arange(VOCAB), shape, table))
    for sharpness in np.linspace(0.2, 4, 12):
        table = np.asarray(jax.nn.log_softmax(sharpness * rng.normal(size=(VOCAB, VOCAB)).astype("f4")))
        with control_flow(form):
            trees = search(table)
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
    trees = grown(rule, np.arange(VOCAB), rule.shape(None, None, None))
    for root in range(VOCAB):
        ranks = [
            [np.argsort(-TABLE[a]).tolist().index(b) for a, b in itertools.pairwise(path)]
            for path in row_paths(trees, root)
        ]
        assert sorted(ranks) == sorted([[], *wanted])
    usual = jspec.FixedShape()
    assert np.asarray(grown(usual, 0, usual.shape(4, 3, 14)).valid).sum() == 14
    for paths, message in (("[[0,0]]", "needs its parent"), ("[[1]]", "elder sibling"), ("[0]", "lists of ranks")):
        with pytest.raises(jspec.JspecError, match=message):
            jspec.FixedShape(jspec.FixedConfig(paths))
    with pytest.raises(jspec.JspecError, match="These paths need depth 4, not 2"):
        rule.shape(2, None, None)


def test_a_coupled_drafter_that_is_the_target_is_always_right_and_keeps_the_text(target, monkeypatch):
    monkeypatch.setattr(coupling, "NOISE_WEIGHT", coupling.DRAFT_WEIGHT)  # It has no error to allow for.
    settings, prompts = replace(ENDLESS, temperature=1.0, max_new_tokens=25), random_prompts(4)
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target), depth=3, width=1, coupled=True)
    samples, plain = engine_for(decoder).generate(prompts, settings), engine_for("none").generate(prompts, settings)
    assert [one.token_ids for one in samples] == [one.token_ids for one in plain]
    assert {count for one in samples for count in one.rounds} == {4}
    with pytest.raises(jspec.JspecError, match="coupled needs the verifier 'match'"):
        jspec.build_decoder(target, "ngram", "rejection", coupled=True)


@pytest.mark.slow
def test_the_audit_catches_the_bias_of_coupling_that_is_forced_on_rejection(optimised):
    assert jspec.audit("model", "rejection", coupled=True).failed == ["sampled law"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "options"),
    [("dspark", {"drafter_options": {"confidence_threshold": 0.4}}), ("model", {"growth": "fixed"})],
)
def test_a_block_head_and_a_fixed_tree_keep_the_law_under_rejection(drafter, options, optimised):
    assert jspec.audit(drafter, "rejection", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "options"), [("dflash+ngram", {"coupled": True}), ("model", {"growth": "best_first"})]
)
def test_coupling_and_best_first_keep_the_very_text_under_match(drafter, options):
    assert short_audit(drafter, "match", **options)
