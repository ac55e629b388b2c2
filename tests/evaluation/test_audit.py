"""The audit itself. tests/verifiers/test_law.py tests the law of every pair of a drafter and a verifier."""

import jax.numpy as jnp
import pytest

import jspec
from jspec.evaluation.audit_checks import CHECKS
from tests.support.audits import AlwaysFirstChild, PrunedByOwnScore, audit_only
from tests.support.marks import slow


@pytest.mark.slow
def test_a_lossless_pair_passes_every_check(optimised_audit):
    report = jspec.audit("mtp", "rejection")
    assert report and len(report.checks) == len(CHECKS) - 1 and not report.distances, report


@pytest.mark.slow
def test_a_lossy_rule_fails_and_is_told_its_distance_from_the_target(optimised_audit):
    report = jspec.audit("ngram", "relaxed")
    assert report.failed == ["greedy output", "sampled law"] and "total variation" in repr(report)
    assert len(report.distances) == 3 and all(one.total_variation > 1.5 * one.noise for one in report.distances)


@pytest.mark.slow
def test_pruning_sampled_children_by_their_own_score_fails(optimised_audit):
    report = audit_only(["greedy output", "sampled law"], PrunedByOwnScore, "rejection")
    assert report.failed == ["sampled law"] and "are expected" in repr(report)


@pytest.mark.slow
def test_a_rule_that_declares_nothing_and_accepts_anything_fails_as_one_that_should_be_exact():
    checks = ["greedy output", "same text as plain decoding"]
    report = audit_only(checks, Repeat, AlwaysFirstChild)
    assert report.failed == checks and not report.distances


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
    report = audit_only([check], drafter)
    assert report.failed == [check] and why in repr(report)
