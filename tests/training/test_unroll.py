from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jspec
from jspec.data.sample import CorpusSample
from jspec.heads import eagle_drafter
from jspec.training import chunks, losses
from jspec.training.features import compute_features
from jspec.training.objectives import Objective
from jspec.training.packing import anchor_mask, columns_for_step, pack
from jspec.training.step import start_learning, train_step
from jspec.training.unroll import label_mask, step_measures
from tests.support.blocks import random_block_head
from tests.support.heads import head_inputs, unroll
from tests.support.models import random_head, tiny_target
from tests.support.training import tiny_corpus


@pytest.mark.parametrize(
    "options", [{}, {"arch": "eagle1"}, {"norm_before_residual": True, "norm_output": True, "fc_norm": True}]
)
def test_training_logits_at_step_k_are_the_drafters_at_depth_k(target, options, monkeypatch):
    head, seen = random_head(target, **options), 6
    tokens, features = head_inputs(head)

    def follow_the_text(key, shape, sampling, root, first, expand, carry, **_):
        found = [first.log_probs]
        for depth in (1, 2, 3):
            mask, zero = (np.arange(3) < depth)[None, None], np.zeros((1, 1), int)
            choices, carry = expand(
                carry, jspec.Frontier(tokens[None, [seen + depth]], zero, zero, depth, depth - 1, mask)
            )
            found.append(choices.log_probs)
        return jnp.concatenate(found)[:, 0], carry

    @jax.jit
    def both(head):
        drafter = jspec.EagleDrafter(head)
        commit = jspec.Commit(tokens[None, :seen], features[:, :seen], tokens[[seen]], np.array([seen]))
        state = drafter.observe(drafter.init(jspec.StateSpec(1, 16)), commit)
        outputs = unroll(head, pack([CorpusSample(tokens, (), "")], 12), features, 4)
        trained = head.logits(outputs[np.arange(4), 0, seen + np.arange(4)])
        return drafter.propose(None, state, jspec.TreeShape(4, 1, 5, sampled=True), None)[0], jax.nn.log_softmax(
            trained
        )

    monkeypatch.setattr(eagle_drafter, "grow", follow_the_text)
    np.testing.assert_allclose(*both(head), atol=1e-4)


def test_feature_token_label_and_mask_line_up_on_a_two_turn_chat():
    class Echo:
        """Its state is the position of the feature it began with, and the token it last read."""

        predict, trains_on = jspec.Head.predict, "anchors"

        def fuse(self, features):
            return features

        def __call__(self, tokens, hidden, positions, attend):
            return jnp.stack([hidden[..., 0], tokens, positions], axis=-1)

    chat = CorpusSample(np.arange(100, 114), ((3, 6), (10, 14)), "")
    rows = pack([chat, CorpusSample(np.arange(100, 104), ((2, 4),), "")], 20)
    outputs, masks = np.asarray(unroll(Echo(), rows, rows.positions[..., None], 3)), np.asarray(label_mask(rows, 3))
    for step, (output, mask) in enumerate(zip(outputs, masks, strict=True)):
        label = rows.positions[mask]  # The label is the target's distribution here, over the next token.
        predicted = [place for place in (3, 4, 5, 10, 11, 12, 13, 2, 3) if place >= step + 2]
        assert (label + 1).tolist() == predicted
        np.testing.assert_array_equal(output[mask].T, [label - 1 - step, 100 + label, label - 1])


def test_anchors_hold_the_tokens_that_an_unrolled_head_reads():
    def predict(anchors):
        return anchors.tokens[..., None]

    rows = pack([CorpusSample(np.arange(100, 110), ((1, 10),))], 12)
    outputs = np.asarray(
        unroll(SimpleNamespace(predict=predict, trains_on="anchors"), rows, rows.positions[..., None], 3)
    )
    for output, mask in zip(outputs, np.asarray(label_mask(rows, 3)), strict=True):
        assert output[mask, 0].tolist() == rows.tokens[mask].tolist() != []  # The label is for the token after it.


def test_packed_samples_do_not_see_each_other(target):
    first, second = CorpusSample(np.arange(2, 12), (), ""), CorpusSample(np.arange(15, 21), (), "")
    head = random_head(target)

    @jax.jit
    def outputs(target, head, rows):
        return unroll(head, rows, compute_features(target, rows, head.taps)[..., :96], 2)[:, 0]

    packed, alone = (outputs(target, head, pack(samples, 16)) for samples in ([first, second], [second]))
    np.testing.assert_allclose(packed[:, 12:16], alone[:, 2:6], atol=1e-4)


def one_step(target, rows, columns=None, **options):
    head, objective = random_head(target), Objective(optax.sgd(1.0), losses.cross_entropy, 2, **options)
    learned = start_learning(head, objective.optimizer)
    return jax.tree.leaves(train_step(learned, head, target, rows, None, jax.random.PRNGKey(0), objective, columns))


@pytest.mark.parametrize("kernel", ["xla", "pallas"])
def test_leaving_prompts_out_of_the_unroll_changes_no_gradient(target, kernel):
    chat = CorpusSample(np.arange(30) % 20, ((9, 12), (25, 30)), "")
    rows = pack([chat, *tiny_corpus().samples[:4]], 64, unroll=2)
    queries = int(anchor_mask(rows.supervised, 2).sum(axis=1).max())
    assert queries < 56
    for few, every in zip(one_step(target, rows, queries=queries, kernel=kernel), one_step(target, rows), strict=True):
        np.testing.assert_allclose(few, every, atol=1e-5)


def test_packing_keeps_every_sample_and_evens_out_the_work():
    rng = np.random.default_rng(0)
    sizes = zip(rng.integers(5, 100, 300), rng.integers(5, 60, 300), strict=True)
    samples = [CorpusSample(np.full(a + b, index), ((a, a + b),), "") for index, (a, b) in enumerate(sizes)]
    rows = pack(samples, 256, unroll=2)
    assert np.bincount(rows.tokens[rows.samples >= 0]).tolist() == [len(sample.token_ids) for sample in samples]
    work = anchor_mask(rows.supervised, 2).sum(axis=1)
    assert work.mean() > 0.85 * work.max()


def test_a_sampled_vocabulary_has_the_batchs_tokens_and_favours_common_ones(target):
    frequency, in_batch = np.array([0] * 50 + [1000] * 5), np.arange(55) < 3
    drawn = [columns_for_step(step, 10, frequency, in_batch, 0)[0] for step in range(20)]
    assert all(len(set(columns)) == 10 and {0, 1, 2} <= set(columns) for columns in drawn)
    counts = np.bincount(np.concatenate(drawn))
    assert counts[50:].min() >= 19 and 0 < counts[3:50].max() < 8
    rows = pack(tiny_corpus().samples[:4], 64)
    for shuffled, plain in zip(one_step(target, rows, np.arange(21)[::-1]), one_step(target, rows), strict=True):
        np.testing.assert_allclose(shuffled, plain, atol=1e-5)


def test_with_its_offsets_a_sampled_vocabulary_counts_every_token_once_on_average():
    frequency, in_batch, counted = np.arange(40) ** 2 // 20, np.arange(40) % 13 == 0, np.zeros(40)
    for step in range(5000):
        columns, offsets = columns_for_step(step, 20, frequency, in_batch, 0)
        counted[columns] += np.exp(offsets) / 5000
    np.testing.assert_allclose(counted, 1, atol=0.25)
    assert counted[:10].mean() == pytest.approx(1, abs=0.08) and counted[in_batch] == pytest.approx(1)


@pytest.mark.parametrize("arch", ["eagle3", "dflash"])
def test_a_loss_sees_the_offsets_in_the_heads_logits(target, arch):
    head = random_head(target) if arch == "eagle3" else random_block_head(target, arch)
    objective = Objective(optax.sgd(0.0), lambda draft, target: draft.logits[:, 1], head.predicted_tokens or 2)
    rows, key, columns = pack(tiny_corpus().samples[:2], 64), np.zeros(2, np.uint32), np.arange(3)
    plain, offset = (
        train_step(start_learning(head, objective.optimizer), head, target, rows, None, key, objective, columns, own)[1]
        for own in np.float32([[0, 0, 0], [1, 2, 4]])
    )
    assert offset["loss"] - plain["loss"] == pytest.approx(2, abs=1e-4)
    np.testing.assert_array_equal(offset["accuracy"], plain["accuracy"])


def test_the_chunked_loss_is_the_dense_one_in_far_less_memory(monkeypatch):
    target = tiny_target(vocab_size=2048, num_hidden_layers=1)
    head, rng = random_head(target, vocabulary=False, taps=(0,)), np.random.default_rng(0)
    outputs, hidden = rng.normal(size=(2, 4, 250, 32)).astype("f4"), rng.normal(size=(4, 250, 32)).astype("f4")
    mask, found = rng.random((2, 4, 250)) < 0.7, {}
    for chunk in (32, 1000):
        monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", chunk * 2 * 2048)

        def loss(outputs, head):
            rows, labels = head.lm_head.weight[...], np.zeros((4, 250), int)
            found = step_measures(head, lambda *both: losses.cross_entropy(*both)[None], outputs, hidden, rows, labels)
            return (found * mask).sum()

        compiled = jax.jit(jax.value_and_grad(loss)).lower(outputs, head).compile()
        found[chunk] = *compiled(outputs, head), compiled.memory_analysis().temp_size_in_bytes
    np.testing.assert_allclose(found[32][0], found[1000][0], rtol=1e-5)
    np.testing.assert_allclose(found[32][1], found[1000][1], atol=1e-5)
    assert found[32][2] < 4 * 250 * 2048 * 4 < found[1000][2]


def test_losses_by_hand():
    draft = jspec.Prediction(jnp.log(jnp.array([[0.9, 0.1]])), jnp.array([[0.5, 3.0]]))
    target = jspec.Prediction(jnp.zeros((1, 2)), jnp.zeros((1, 2)), jnp.array([1]))
    entropy, smooth = -np.log(0.9 * 0.1) / 2, (0.125 + 2.5) / 2
    expected = {
        "cross_entropy": entropy,
        "sharpened": entropy,
        "corpus_token": -np.log(0.1),
        "dspark": -0.1 * np.log(0.1) + 0.9 * 0.8,
        "regression": smooth,
        "eagle1": smooth + entropy / 10,
        "acceptance": -np.log(0.6),
        "lk_hybrid": np.exp(-1.8) * (entropy - np.log(2)) + (1 - np.exp(-1.8)) * 0.4,
        "expected_length": 0.6,
    }
    assert {name: float(loss(draft, target)[0]) for name, loss in losses.LOSSES.items()} == pytest.approx(expected)
    assert losses.sharpened(draft, draft)[0] == pytest.approx(-(81 * np.log(0.9) + np.log(0.1)) / 82)
