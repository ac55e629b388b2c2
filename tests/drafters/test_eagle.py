import jax
import numpy as np
import pytest

import jspec
from jspec.heads.eagle_drafter import LONG_COMMIT
from jspec.heads.files.drafting import HeadConfig, drafter_of
from tests.support.decoding import greedy_context
from tests.support.models import VOCAB, make_drafter, random_head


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


@jax.jit
def first_tree(decoder, commit):
    drafter, key = decoder.drafter, np.zeros((1, 2), np.uint32)
    state = drafter.observe(drafter.init(jspec.StateSpec(1, 32)), commit)
    return drafter.propose(key, state, decoder.shape.for_drafters(), greedy_context())[0]


def test_a_window_and_kept_tokens_give_the_scores_of_a_cache_free_head(target):
    """The window is shorter than the tree is deep, so a node loses ancestors too."""
    head, length, depth, (window, keep_first) = random_head(target, vocabulary=False), 9, 4, (2, 3)
    drafter = drafter_of(head, HeadConfig(window=window, keep_first=keep_first))
    decoder = jspec.build_decoder(target, drafter, depth=depth, width=2, nodes=1 + 2 + 4 * (depth - 1), coupled=False)
    rng, slots = np.random.default_rng(0), np.arange(length + depth - 1)
    tokens = rng.integers(0, VOCAB, (1, length + 1))
    features = rng.standard_normal((1, length, len(head.taps) * target.hidden_size), np.float32)
    commit = jspec.Commit(tokens[:, :-1], features, tokens[:, -1], np.array([length]))
    tree = jax.device_get(first_tree(decoder, commit))
    seen = (slots <= slots[:, None]) & ((slots > slots[:, None] - window) | (slots < keep_first))

    @jax.jit
    def log_probs(following):
        """After each slot, with the head's own states in those past the context."""
        hidden = jax.numpy.pad(head.fuse(features), ((0, 0), (0, depth - 1), (0, 0)))
        for _ in range(depth):
            out = head(following, hidden, slots[None], lambda _, *qkv: jax.nn.dot_product_attention(*qkv, mask=seen))
            hidden = hidden.at[:, length:].set(out[:, length - 1 : -1])
        return jax.nn.log_softmax(head.logits(out[0]))

    paths = {0: tokens[0, 1:].tolist()}
    for node, (token, parent) in enumerate(zip(tree.tokens[0, 1:], tree.parents[0, 1:], strict=True), start=1):
        path, paths[node] = paths[parent], [*paths[parent], token]
        expected = log_probs(np.array([path + [0] * (len(slots) - len(path))], np.int32))[len(path) - 1, token]
        assert tree.scores[0, node] - tree.scores[0, parent] == pytest.approx(float(expected), abs=1e-4)
    assert max(map(len, paths.values())) == length + depth
    assert (drafter.head.describe()["window"], head.reach) == (window, None) and "window" not in head.describe()


def test_a_window_that_would_do_nothing_is_refused(target, monkeypatch):
    for wrong, message in (({"keep_first": 4}, "needs a window"), ({"window": -1}, "at least 0")):
        with pytest.raises(jspec.JspecError, match=message):
            HeadConfig(**wrong)
    head = random_head(target)
    monkeypatch.setattr(type(head), "drafter", lambda _: make_drafter("ngram", target))
    with pytest.raises(jspec.JspecError, match="window has no effect on Eagle3"):
        drafter_of(head, HeadConfig(window=4))
