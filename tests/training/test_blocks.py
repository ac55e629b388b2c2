import numpy as np
import optax
import pytest
from scipy.special import expit, logsumexp, softmax

import jspec
from jspec.cli import main
from jspec.training import chunks, losses
from jspec.training.features import compute_features
from jspec.training.log import MetricsLog
from jspec.training.objectives import Objective
from jspec.training.packing import pack
from jspec.training.step import start_learning, train_step
from tests.support.blocks import random_block_head, slow_block_logits, slow_block_states, slow_correction, slow_scores
from tests.support.faults import interrupted
from tests.support.models import checkpoint
from tests.support.paths import read_rows
from tests.support.training import config, tiny_corpus

pytestmark = pytest.mark.usefixtures("one_batch_size")


@pytest.mark.parametrize(
    ("arch", "weighting"),
    [("dflash", "position"), ("dflash", "dpace"), ("dspark", "position"), ("dflash2", "position")],
)
def test_the_loss_is_the_papers(target, arch, weighting, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 1000)
    head, tokens = random_block_head(target, arch, weighting=weighting), np.random.default_rng(0).integers(24, size=20)
    rows, steps = pack([sample := jspec.CorpusSample(tokens, ((3, 9), (12, 20)))], 24), head.predicted_tokens
    objective = Objective(optax.sgd(0.0), losses.LOSSES[head.default_loss], steps)
    key = np.zeros(2, np.uint32)
    ours = train_step(start_learning(head, objective.optimizer), head, target, rows, None, key, objective)[1]["loss"]

    features, ids = np.asarray(compute_features(target, rows, head.taps))[0], np.asarray(head.token_ids()).tolist()
    target_probs = softmax(np.asarray(target.logits(features[:, -32:]))[:, ids], axis=-1)
    total = weight = 0
    for root, end in [(at, stop) for start, stop in sample.spans for at in range(start, stop - 1)]:
        logits, terms, right = slow_block_logits(head, features[:root, :-32], tokens[root]), [], []
        for slot, before in enumerate(range(root, min(root + steps, end - 1))):
            probs, label = softmax(logits[slot] + slow_correction(head, tokens[before])), tokens[before + 1]
            right.append(probs[ids.index(label)] if label in ids else 0)
            terms.append(-np.log(right[-1] or 1))
            if arch == "dspark":
                distance = np.abs(probs - target_probs[before]).sum()
                terms[-1] = (
                    0.1 * terms[-1]
                    + 0.9 * distance
                    + confidence_loss(head, rows, features, root, slot, 1 - distance / 2)
                )
            if arch == "dflash2":
                state = slow_block_states(head, features[:root, :-32], tokens[root])[slot]
                terms[-1] += selector_loss(slow_scores(head, state, tokens[before]), logits[slot], target_probs[before])
        decay = np.exp(-np.arange(len(terms)) / (4 if arch == "dspark" else 2))
        reached = np.cumprod((1 + np.array(right)) / 2)
        total += np.dot(terms, decay if weighting == "position" else np.cumsum(reached[::-1])[::-1])
        weight += decay.sum() if weighting == "position" else len(terms)
    assert float(ours) == pytest.approx(total / weight, rel=1e-4)


def selector_loss(scores, logits, target_probs):
    candidates, label = np.argsort(-logits)[:5], target_probs.argmax()
    if label not in candidates:
        candidates[-1] = label
    return logsumexp(scores[candidates]) - scores[label]


def confidence_loss(head, rows, features, root, slot, accepted):
    state = slow_block_states(head, features[:root, :-32], rows.tokens[0, root])[slot]
    inputs = np.r_[state, np.asarray(head.markov_head.markov_w1.weight[rows.tokens[0, root + slot]])]
    chance = expit(inputs @ np.asarray(head.confidence_head.proj.weight[0]) + float(head.confidence_head.proj.bias[0]))
    return -accepted * np.log(chance) - (1 - accepted) * np.log(1 - chance)


@pytest.mark.slow
def test_a_block_head_learns_resumes_exactly_and_runs_by_its_folder_alone(target, tmp_path, monkeypatch):
    options = {"taps": (0, 1, 2), "layers": 1, "block_size": 3, "markov_rank": 4}
    run = config(
        arch="dspark",
        arch_options=options,
        unroll=3,
        steps=120,
        learning_rate=1e-2,
        anchors=12,
        sampled_vocab=18,
        checkpoint_every=50,
        validation_samples=4,
    )

    def train(name):
        return jspec.train(target, tiny_corpus(), run, out=tmp_path / name)

    interrupted(monkeypatch, MetricsLog, "add", 70, lambda: train("a"))
    train("a"), train("b")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    first, *_, last = read_rows(tmp_path / "a/metrics.jsonl")
    assert last["acceptance_length"] > first["acceptance_length"] + 0.3
    (tmp_path / "hi.txt").write_text("hi\na cab")
    line = f"bench --target {checkpoint()} --draft {tmp_path}/a --prompts {tmp_path}/hi.txt --max-new-tokens 20"
    assert main(f"{line} --replay --out {tmp_path}/replayed".split()) == 0
    replayed = jspec.Results.load(tmp_path / "replayed")
    live = jspec.evaluate(
        jspec.build_decoder(target, train("a").drafter()), ["hi", "a cab"], jspec.Settings(max_new_tokens=20)
    )
    assert [one.rounds for one in replayed.samples] == [one.rounds for one in live.samples]
    assert replayed.manifest["drafter"]["name"] == "dspark"


def test_accuracy_counts_the_labels_that_were_drawn(target):
    """With one draft token the head is always right, though its few blocks have more labels than they do on average."""
    head = random_block_head(target, layers=1)
    head.vocabulary[...] = np.r_[7, head.vocabulary[1:]]
    rows = pack([jspec.CorpusSample(np.full(20, 7), ((3, 9), (12, 20)))], 24)
    objective = Objective(optax.sgd(0.0), losses.corpus_token, 3, anchors=2)

    def accuracy(seed):
        learned, key = start_learning(head, objective.optimizer), np.array([0, seed], np.uint32)
        return train_step(learned, head, target, rows, None, key, objective, np.array([0]))[1]["accuracy"].tolist()

    assert max(accuracy(seed) for seed in range(8)) == [1, 1, 1]
