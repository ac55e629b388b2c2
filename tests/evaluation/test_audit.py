import jax.numpy as jnp
import pytest

import jspec
from jspec.evaluation.toy import toy_model
from jspec.verifiers import Match, Rejection
from tests.support.audits import short_audit
from tests.support.marks import slow


# The other pairs would compile nothing that these do not. tests/drafters/test_growth.py audits block heads, and
# a draft model under rejection.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "verifier", "options"),
    [
        ("eagle", "rejection", {}),
        ("eagle", "block", {"arch": "eagle1"}),
        ("ngram", "block", {}),
        ("eagle+ngram", "rejection", {}),
    ],
)
def test_every_lossless_pair_passes(drafter, verifier, options, optimised):
    assert jspec.audit(drafter, verifier, drafter_options=options)


class PrunedByOwnScore(jspec.ModelDrafter):
    def __init__(self, target):
        super().__init__(toy_model(layers=1, seed=1), target)

    def propose(self, key, state, shape, sampling):
        tree, state = super().propose(key, state, shape, sampling)
        return tree.replace(valid=tree.valid & (tree.scores > jnp.log(0.2))), state


class RatioTestOnBestChildren(jspec.ModelDrafter):
    """Claims that its likeliest tokens were drawn from a uniform distribution."""

    def __init__(self, target):
        super().__init__(toy_model(layers=1, seed=1), target)

    def propose(self, key, state, shape, sampling):
        tree, state = super().propose(key, state, jspec.TreeShape(shape.depth, shape.width, shape.nodes), sampling)
        return tree.replace(draft_probs=jnp.full((*tree.tokens.shape, 5), 0.2)), state


class NoResidual(Rejection):
    def verify(self, key, position, tree, target_probs):
        node, _ = super().verify(key, position, tree, target_probs)
        return node, jspec.draw(key, position + tree.depths()[node] + 1, target_probs(node))


class AlwaysFirstChild(Match):
    def verify(self, key, position, tree, target_probs):
        node = tree.children(0).argmax()
        return node, jspec.draw(key, position + 2, target_probs(node))


@pytest.mark.slow
def test_pruning_sampled_children_by_their_own_score_fails(optimised):
    report = jspec.audit(PrunedByOwnScore, "rejection")
    assert report.failed == ["sampled law"] and "are expected" in repr(report)


@pytest.mark.slow
@pytest.mark.parametrize(("drafter", "verifier"), [(RatioTestOnBestChildren, "rejection"), ("model", NoResidual)])
def test_biased_rules_fail(drafter, verifier, optimised):
    assert "sampled law" in jspec.audit(drafter, verifier).failed


@pytest.mark.slow
def test_a_rule_that_accepts_anything_fails():
    assert "greedy output" in short_audit("ngram", AlwaysFirstChild).failed


@pytest.mark.slow
def test_a_lossy_rule_fails_and_is_told_its_distance_from_the_target():
    report = short_audit("model", "relaxed", samples=1536)
    assert report.failed == ["greedy output", "sampled law"] and "total variation" in repr(report)
    assert len(report.distances) == 3 and all(one.total_variation > 1.5 * one.noise for one in report.distances)


class Repeat(jspec.Drafter):
    def init(self, spec):
        return jnp.zeros(spec.batch, jnp.int32)

    def observe(self, state, commit):
        return commit.next_token

    def propose(self, key, state, shape, sampling):
        tokens = jnp.tile(state[:, None], shape.nodes)
        return jspec.Tree.chain(tokens, jnp.arange(shape.nodes) <= shape.depth), state


class TooDeep(Repeat):
    def propose(self, key, state, shape, sampling):
        return jspec.Tree.chain(jnp.tile(state[:, None], shape.nodes)), state


class CopiesRowZero(Repeat):
    def propose(self, key, state, shape, sampling):
        tree, _ = super().propose(key, state, shape, sampling)
        return tree.replace(tokens=tree.tokens.at[:, 1:].set(state[0])), state


class ChangesDtype(Repeat):
    def observe(self, state, commit):
        return commit.next_token.astype(jnp.float32)


@pytest.mark.parametrize(
    ("drafter", "check", "why"),
    [
        *slow(
            (TooDeep, "well-formed trees", "deeper than shape.depth"),
            (CopiesRowZero, "independent rows", "its place in the batch"),
        ),
        (ChangesDtype, "stable state", "observe turns the state"),
    ],
)
def test_a_faulty_drafter_is_told_which_check_failed_and_why(drafter, check, why):
    report = short_audit(drafter)
    assert check in report.failed and why in repr(report)
