"""Each rule alone, on trees and distributions small enough to work out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.common.pytrees import take_rows
from jspec.core.node_probs import NodeProbs
from jspec.core.sequences import Sequences
from jspec.evaluation.toy import exact_probs
from jspec.verifiers import Block, Rejection, Typical

KEYS = jax.random.split(jax.random.PRNGKey(0), 40_000)


def everywhere(probs, tree):
    """A target that has the distribution `probs` after every node."""
    row = take_rows(Sequences.of([0], jspec.Settings(temperature=1), 8, 0, 0), 0)
    return NodeProbs(jax.tree.map(jnp.asarray, row), tree, jnp.tile(jnp.log(probs), (tree.size, 1)))


def verify_sampled_chains(verifier, target_probs, draft_probs, depth):
    """The accepted node and the next token, for each of many chains drawn from `draft_probs`."""

    def one(key):
        drafts = jax.random.categorical(jax.random.fold_in(key, 99), jnp.log(draft_probs), shape=(depth + 1,))
        tree = jspec.Tree.chain(drafts).replace(draft_probs=jnp.tile(draft_probs, (depth + 1, 1)))
        return verifier.verify(key, jnp.int32(3), tree, everywhere(target_probs, tree))

    return map(np.asarray, jax.jit(jax.vmap(one))(KEYS))


@pytest.mark.parametrize("verifier", [Rejection(), Block()])
def test_the_token_after_a_rejection_follows_the_residual(verifier):
    node, token = verify_sampled_chains(verifier, jnp.array([0.1, 0.5, 0.4]), jnp.array([0.7, 0.1, 0.2]), 1)
    assert (node == 0).mean() == pytest.approx(0.6, abs=0.01)
    np.testing.assert_allclose(np.bincount(token[node == 0]) / (node == 0).sum(), [0, 2 / 3, 1 / 3], atol=0.015)


@pytest.mark.parametrize(("verifier", "expected"), [(Rejection(), 10 / 9), (Block(), 11 / 9)])
def test_accepted_tokens_in_the_block_verification_papers_example(verifier, expected):
    node, _ = verify_sampled_chains(verifier, jnp.array([1 / 3, 2 / 3]), jnp.array([2 / 3, 1 / 3]), 2)
    assert node.mean() == pytest.approx(expected, abs=0.015)


def test_typical_takes_the_longest_plausible_path_and_is_marked_lossy():
    tree = jspec.Tree(jnp.array([0, 0, 1, 2, 1, 2]), jnp.array([-1, 0, 0, 1, 2, 4]), jnp.ones(6, bool), jnp.zeros(6))
    node, _ = jax.jit(Typical().verify)(KEYS[0], 0, tree, everywhere(jnp.array([0.7, 0.29, 0.01]), tree))
    assert node == 4 and not Typical.lossless


def test_the_penalty_counts_a_nodes_ancestors_and_never_its_siblings():
    settings = jspec.Settings(temperature=1, repetition_penalty=2)
    row = jax.tree.map(jnp.asarray, take_rows(Sequences.of([5, 0], settings, 8, 0, 0), 0))
    tree = jspec.Tree(jnp.array([0, 1, 2, 1, 3]), jnp.array([-1, 0, 0, 1, 2]), jnp.ones(5, bool), jnp.zeros(5))
    logits = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    for node, context in enumerate([[5, 0], [5, 0, 1], [5, 0, 2], [5, 0, 1, 1], [5, 0, 2, 3]]):
        probs = jax.jit(NodeProbs.__call__)(NodeProbs(row, tree, logits), node)
        np.testing.assert_allclose(probs, exact_probs(logits[node], context, settings), atol=1e-6)
