"""The losses that follow a whole draft, against passes over one path at a time with no cache."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit, log_softmax, softmax

import jspec
from jspec.training import chunks, losses
from jspec.training.features import compute_features
from jspec.training.objectives import Objective
from jspec.training.own_trees import OwnTree
from jspec.training.packing import pack
from jspec.training.plan import own_tree_of
from jspec.training.step import start_learning, train_step
from tests.support.blocks import random_block_head, slow_block_logits
from tests.support.decoding import paths
from tests.support.models import random_head

STEPS, WIDTH, NODES, LENGTH = 3, 2, 6, 16


def loss_of(target, head, rows, objective, columns=None):
    learned, key = start_learning(head, objective.optimizer), np.zeros(2, np.uint32)
    metrics = train_step(learned, head, target, rows, None, key, objective, columns)[1]
    assert 0 < metrics["gradient_norm"] < np.inf
    return float(metrics["loss"])


@jax.jit
def _one_step(head, tokens, hidden):
    def attend(_, queries, keys, values):
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True)

    outputs = head(tokens[None], hidden[None], jnp.arange(LENGTH)[None], attend)[0]
    return outputs, head.logits(outputs)


class Slow:
    """An EAGLE head on one sample."""

    def __init__(self, target, head, tokens):
        features = np.asarray(compute_features(target, pack([jspec.CorpusSample(tokens, ())], LENGTH), head.taps))[0]
        self.head, self.tokens, self.ids = head, list(tokens), np.asarray(head.token_ids()).tolist()
        self.features, self.fused = features[:, :-32], np.asarray(head.fuse(features[:, :-32]))
        self.target_logits = np.asarray(target.logits(features[:, -32:]))[:, self.ids]

    def log_probs(self, root, path):
        """For the children of `path`, which is below the token at `root`."""
        text, hidden = np.resize([*self.tokens[1 : root + 1], *path], LENGTH), self.fused.copy()
        for place in range(root - 1, root + len(path)):
            outputs, logits = jax.device_get(_one_step(self.head, text, hidden))
            hidden[place + 1] = outputs[place]
        return log_softmax(logits[place])

    def levels(self, root):
        """Each level's candidates in EAGLE-2's beam, as scores by path."""
        beam, found = {(): 0.0}, []
        for _ in range(STEPS):
            found.append({})
            for path, score in beam.items():
                log_probs = self.log_probs(root, path)
                found[-1] |= {(*path, self.ids[one]): score + log_probs[one] for one in np.argsort(-log_probs)[:WIDTH]}
            beam = dict(sorted(found[-1].items(), key=lambda item: -item[1])[:WIDTH])
        return found

    def leads(self, root, truth, nodes):
        """By how much each true node is in the tree."""
        rivals = [
            sorted((-score for path, score in level.items() if path != truth[: len(path)]))
            for level in self.levels(root)
        ]
        everywhere, score, found = sorted(np.concatenate(rivals)), 0, []
        for step, token in enumerate(truth):
            if token not in self.ids:
                return found
            log_probs, parent = self.log_probs(root, truth[:step]), score
            own = log_probs[self.ids.index(token)]
            score, bars = score + own, [own - np.sort(np.delete(log_probs, self.ids.index(token)))[-WIDTH]]
            if nodes:
                bars.append(score + everywhere[nodes - 2 - step])
                bars += [parent + rivals[step - 1][WIDTH - 1]] if step and len(rivals[step - 1]) >= WIDTH else []
            found.append(min(bars))
        return found


@pytest.fixture(scope="module")
def head(target):
    head = random_head(target)
    head.norm.weight[...] *= 10  # Sure enough of itself that its trees differ in shape.
    return head


@pytest.fixture(scope="module")
def slow_samples(target, head):
    """Text that the head often, but not always, has in its trees. Each has the first token of its reply."""
    rng, found = np.random.default_rng(0), []
    for length, start in ((12, 3), (10, 4)):
        tokens = rng.integers(24, size=length)
        for place in range(start, length):
            slow = Slow(target, head, tokens)
            order = np.argsort(-slow.log_probs(place - 1, ()))
            tokens[place] = 4 if place == 9 else slow.ids[order[rng.choice([0, 0, 0, 1, 2])]]  # It cannot draft 4.
        found.append((Slow(target, head, tokens), start))
    return found


def drafts_in(slow_samples):
    for slow, start in slow_samples:
        for root in range(start - 1, len(slow.tokens) - 1):
            yield slow, root, tuple(slow.tokens[root + 1 : root + 1 + STEPS])


def packed(slow_samples):
    samples = [jspec.CorpusSample(np.array(slow.tokens), ((start, len(slow.tokens)),)) for slow, start in slow_samples]
    return pack(samples, 24, STEPS)


def test_expected_length_over_unroll_steps_at_a_temperature(target, head, slow_samples, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 400)
    lengths = []
    for slow, root, truth in drafts_in(slow_samples):
        drafts = np.exp([slow.log_probs(root, truth[:step]) for step in range(len(truth))])
        wanted = softmax(slow.target_logits[root : root + len(truth)] / 0.5, axis=-1)
        lengths.append(np.cumprod(np.minimum(drafts, wanted).sum(axis=-1)).sum())
    objective = Objective(optax.sgd(0.0), losses.expected_length, STEPS, target_temperature=0.5)
    assert loss_of(target, head, packed(slow_samples), objective) == pytest.approx(-np.mean(lengths), rel=1e-4)


def test_expected_length_over_a_blocks_slots(target):
    head, tokens = random_block_head(target, layers=1), np.random.default_rng(0).integers(24, size=LENGTH)
    rows, ids, lengths = pack([jspec.CorpusSample(tokens, ((3, LENGTH),))], LENGTH), np.asarray(head.token_ids()), []
    features = np.asarray(compute_features(target, rows, head.taps))[0]
    wanted = softmax(np.asarray(target.logits(features[:-1, -32:]))[:, ids], axis=-1)
    for root in range(3, LENGTH - 1):
        own = wanted[root : root + 3]
        drafts = softmax(slow_block_logits(head, features[:root, :-32], tokens[root]), axis=-1)[: len(own)]
        lengths.append(np.cumprod(np.minimum(drafts, own).sum(axis=-1)).sum())
    objective = Objective(optax.sgd(0.0), losses.expected_length, 3)
    assert loss_of(target, head, rows, objective) == pytest.approx(-np.mean(lengths), rel=1e-4)


def no_loss(draft, target):
    return jnp.zeros(len(draft.logits))


@pytest.mark.parametrize("nodes", [None, NODES])
def test_own_trees_reward_each_true_node_by_its_lead_over_its_rivals(target, head, slow_samples, nodes, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 400)
    lengths = [np.cumprod(expit(slow.leads(root, truth, nodes))).sum() for slow, root, truth in drafts_in(slow_samples)]
    objective = Objective(optax.sgd(0.0), no_loss, STEPS, own_tree=OwnTree(WIDTH, nodes))
    ours = loss_of(target, head, packed(slow_samples), objective, columns=np.arange(21)[::-1])
    assert ours == pytest.approx(-np.mean(lengths), rel=1e-4)


def test_a_true_node_leads_exactly_if_the_drafter_has_it_in_its_tree(head, slow_samples):
    @jax.jit
    def tree_at(head, tokens, features, root):
        drafter = head.drafter()
        commit = jspec.Commit(tokens[None], features[None], tokens[root, None], root[None])
        state = drafter.observe(drafter.init(jspec.StateSpec(1, 32)), commit)
        greedy = jspec.Sampling(jnp.zeros(1), jnp.zeros(1, int), jnp.ones(1), jnp.ones(1))
        return drafter.propose(jnp.zeros((1, 2), "uint32"), state, jspec.TreeShape(STEPS, WIDTH, NODES), greedy)[0]

    depths = []
    for slow, root, text in drafts_in(slow_samples):
        tree = jax.device_get(tree_at(head, np.resize(slow.tokens, LENGTH), slow.features, root))
        drafted = {path[1:] for path in paths(tree.tokens[0].tolist(), tree.parents[0].tolist())}
        for truth in (text, *slow.levels(root)[-1]):
            depths.append(sum(truth[: step + 1] in drafted for step in range(len(truth))))
            assert np.cumprod(np.array(slow.leads(root, truth, NODES)) > 0).sum() == depths[-1]
    assert set(depths) == {0, 1, 2, 3}


def test_own_trees_are_refused_for_a_head_that_drafts_otherwise(target):
    class Parallel(jspec.Head):
        taps = (0,)

        def predict(self, anchors):
            raise AssertionError

    for head, options, message in (
        (random_block_head(target, layers=1), {"own_tree_width": 2}, "A block head cannot"),
        (Parallel(target, None), {"own_tree_nodes": 8}, "Parallel does not"),
    ):
        with pytest.raises(jspec.JspecError, match=message):
            own_tree_of(jspec.TrainConfig(**options), head)
