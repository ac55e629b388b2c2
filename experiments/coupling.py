"""Fit the two weights with which a coupled drafter scores its choices: python experiments/coupling.py CORPUS

On a corpus's text, the target draws a token with Gumbel noise at temperature 1. A drafter that knows the noise gives
each token the chance softmax(a x its own log-probability + b x the noise). This prints how well each (a, b) does.
"""

import itertools
from pathlib import Path

import jax
import numpy as np
import tyro
from scipy.special import log_softmax

import jspec
from jspec.evaluation.tables import Table
from jspec.heads.shipped import head_for
from jspec.training.features import compute_features
from jspec.training.packing import pack
from jspec.training.unroll import SpanAttention, label_mask, predict

WEIGHTS = list(itertools.product((0.7, 0.85, 1.0, 1.3, 1.7, 2.2), (0.5, 0.7, 0.85, 1.0)))  # a, and b / a.


def main(corpus: Path, /, larger: str = "HuggingFaceTB/SmolLM2-360M-Instruct", rows: int = 4):
    small = jspec.load_target()
    head, batch = jspec.load_head(head_for(small), small), pack(jspec.Corpus.load(corpus)[: 4 * rows].samples, 512)
    batch = jax.tree.map(lambda array: array[:rows], batch)
    counted, features = np.asarray(label_mask(batch, 1)[0]), compute_features(small, batch, head.taps)
    places = np.broadcast_to(np.arange(512), batch.tokens.shape)
    states = predict(head, batch, features[..., : -small.hidden_size], 1, places, SpanAttention(None, "xla"))[0]
    of_small, large = np.asarray(small.logits(features[..., -small.hidden_size :][counted])), jspec.load_target(larger)
    pairs = {
        "the shipped head": (np.asarray(head.logits(states[counted])), np.asarray(head.token_ids()), of_small),
        "a small model": (
            of_small,
            np.arange(small.vocab_size),
            np.asarray(large.logits(compute_features(large, batch, ())[counted])),
        ),
    }
    for name, (draft, ids, target) in pairs.items():
        noise = np.random.default_rng(0).gumbel(size=target.shape).astype("f4")
        drawn, log_probs = (target + noise).argmax(axis=1), log_softmax(draft, axis=1)
        top = np.argpartition(-(log_probs + noise[:, ids]), 256, axis=1)[:, :256]  # The others have no chance.
        log_probs, noise = (np.take_along_axis(array, top, axis=1) for array in (log_probs, noise[:, ids]))
        is_drawn, lines = ids[top] == drawn[:, None], []
        for weight, ratio in WEIGHTS:
            scores = log_softmax(weight * (log_probs + ratio * noise), axis=1)
            ranked = np.take_along_axis(is_drawn, np.argsort(-scores, axis=1), axis=1)
            lines.append(
                [
                    weight,
                    weight * ratio,
                    -scores[is_drawn].mean(),
                    ranked[:, 0].mean(),
                    ranked[:, :4].sum(axis=1).mean(),
                ]
            )
        Table(f"{name}, {len(drawn)} tokens", ["a", "b", "log loss", "best is drawn", "in the best 4"], lines).print()


if __name__ == "__main__":
    tyro.cli(main)
