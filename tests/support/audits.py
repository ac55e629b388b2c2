"""Parts of the audit, and methods with a planted bias."""

from unittest import mock

import jax.numpy as jnp

import jspec
from jspec.evaluation.audit_checks import CHECKS
from jspec.evaluation.toy import toy_model
from jspec.verifiers import Match, Rejection


def audit_only(checks, *method, **options):
    """Each check that is named runs in full. The others do not run, and the report has no line for them."""
    with mock.patch.dict(CHECKS, {name: CHECKS[name] for name in checks}, clear=True):
        return jspec.audit(*method, **options)


class _SmallModel(jspec.ModelDrafter):
    def __init__(self, target):
        super().__init__(toy_model(layers=1, seed=1), target)


def pruned_by_own_score(tree):
    return tree.replace(valid=tree.valid & (tree.scores > jnp.log(0.2)))


class PrunedByOwnScore(_SmallModel):
    def propose(self, key, state, shape, sampling):
        tree, state = super().propose(key, state, shape, sampling)
        return pruned_by_own_score(tree), state


class NoResidual(Rejection):
    def verify(self, key, position, tree, target_probs):
        node, _ = super().verify(key, position, tree, target_probs)
        return node, jspec.draw(key, position + tree.depths()[node] + 1, target_probs(node))


class AlwaysFirstChild(Match):
    def verify(self, key, position, tree, target_probs):
        node = tree.children(0).argmax()
        return node, jspec.draw(key, position + 2, target_probs(node))
