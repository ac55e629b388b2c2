"""Rows that share a round's nodes, against enumeration and plain decoding."""

import itertools
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

import jspec
from jspec import decode
from jspec.core.node_budget import share_nodes
from jspec.core.sequences import Sequences
from tests.support.decoding import ENDLESS, decoder_for, outputs_and_rounds, prefilled, step
from tests.support.models import random_prompts

ROWS, NODES, END = 3, 4, 9
share = jax.jit(share_nodes, static_argnums=(2, 3))


def rows_with(left):
    rows = [Sequences.of([1], jspec.Settings(end_tokens=(END,)), 16, 0, 0)] * len(left)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows).replace(limit=1 + np.array(left))


def random_trees(rng):
    """Chances come from a few values, so that many are tied, with their parents too."""
    parents = np.array([[-1, *(rng.integers(node) for node in range(1, NODES))] for _ in range(ROWS)])
    chances = np.ones((ROWS, NODES), np.float32)
    for row, node in itertools.product(range(ROWS), range(1, NODES)):
        chances[row, node] = chances[row, parents[row, node]] * rng.choice([1, 0.5, 0.25])
    return jspec.Tree(rng.integers(END - 6, END + 1, chances.shape), parents, chances > 0, np.log(chances))


def expected_tokens(tree, left, kept):
    """What a round emits on average if the nodes `kept` are verified. None if they are no subtrees."""
    total = 0
    for row, node in zip(*np.nonzero(kept), strict=True):
        path = [node]
        while path[-1]:
            path.append(tree.parents[row, path[-1]])
        if not kept[row, path].all():
            return None
        # An accepted node adds the token after it, if the reply goes on.
        total += np.exp(tree.scores[row, node]) * (len(path) <= left[row] and END not in tree.tokens[row, path[:-1]])
    return total


def test_no_choice_of_subtrees_is_expected_to_emit_more():
    rng, budget = np.random.default_rng(0), 6
    for _ in range(30):
        tree, left = random_trees(rng), rng.choice([0, 1, 2, 9, 9, 9], ROWS)
        kept = np.asarray(share(tree, rows_with(left), budget, None).valid)
        assert kept.sum() <= budget
        assert kept[:, 0].tolist() == (left > 0).tolist()
        every = (np.isin(range(kept.size), chosen) for chosen in itertools.combinations(range(kept.size), budget))
        found = (expected_tokens(tree, left, one.reshape(kept.shape)) for one in every if one[::NODES][left > 0].all())
        assert expected_tokens(tree, left, kept) == pytest.approx(max(filter(None, found), default=0))


def test_equal_scores_share_evenly_and_wild_ones_leave_no_orphan():
    chains, rows = jspec.Tree.chain(np.ones((ROWS, NODES), int)), rows_with([9] * ROWS)
    assert share(chains, rows, 6, None).valid.sum(axis=1).tolist() == [2, 2, 2]
    wild = np.array([[-9, np.nan, 5, 5], [-np.inf, -3, np.inf, -1], [0, -2, -1, -4]], np.float32)
    assert share(chains.replace(scores=wild), rows, 6, None).valid.sum(axis=1).tolist() == [1, 2, 3]


def test_each_data_shard_has_its_own_budget():
    scores = -(np.arange(1, 5, dtype=np.float32)[:, None] ** 3) * np.arange(NODES)
    chains = jspec.Tree.chain(np.ones((4, NODES), int)).replace(scores=scores)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    assert share(chains, rows_with([9] * 4), 5, mesh).valid.sum(axis=1).tolist() == [4, 1, 3, 2]


def test_the_text_is_the_same_and_the_target_runs_only_the_budget():
    whole, prompts = decoder_for("eagle"), random_prompts(4)
    shared = whole.replace(node_budget=14)
    settings = [replace(ENDLESS, temperature=row % 2, max_new_tokens=6 + 6 * row) for row in range(4)]
    state, sizes = prefilled(whole, prompts, settings), []
    program = jax.jit(decode.run_target).lower(shared, state.cache, step(shared, state)[1].tree).as_text()
    inputs = re.findall(r"call @project\w*\(.*?\) : \(tensor<(\d+x\d+)x", program)
    assert set(inputs) == {"1x14"}
    while (live := np.asarray(state.sequences.active)).any():
        state, info = step(shared, state)
        sizes.append(np.asarray(info.tree.valid).sum(axis=1))
        assert ((sizes[-1] > 0) == live).all()
    assert state.sequences.outputs() == outputs_and_rounds(whole, prompts, settings)[0]
    assert np.sum(sizes, axis=1).max() == 14
    assert np.max(sizes) > 7  # What finished rows leave goes to the others.


@pytest.mark.parametrize(
    ("drafter", "verifier", "budget", "message"),
    [("ngram", "rejection", 8, "needs the verifier 'match'"), ("none", "match", 8, "needs a drafter"),
     ("ngram", "match", 0, "at least 1")],
)  # fmt: skip
def test_a_budget_that_cannot_work_is_refused(target, drafter, verifier, budget, message):
    with pytest.raises(jspec.JspecError, match=message):
        jspec.build_decoder(target, drafter, verifier, node_budget=budget)


def test_a_budget_with_no_room_for_the_roots_is_refused():
    decoder, config = decoder_for("ngram").replace(node_budget=2), jspec.EngineConfig(batch_size=3)
    with pytest.raises(jspec.JspecError, match="but 3 share 2"):
        jspec.Engine(decoder, config)
    with pytest.raises(jspec.JspecError, match="but 3 share 2"):
        jspec.evaluate(decoder, random_prompts(3), ENDLESS, config, replay=True)
    with pytest.raises(jspec.JspecError, match="but 3 share 2"):
        share_nodes(jspec.Tree.chain(np.ones((ROWS, NODES), int)), rows_with([9] * ROWS), 2, None)
