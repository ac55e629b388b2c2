import functools
from dataclasses import replace

import numpy as np

import jspec
from tests.support.models import tiny_target

CORPUS = jspec.CorpusConfig(max_new_tokens=12, max_length=64)


@functools.cache
def tiny_corpus():
    return jspec.build_corpus(tiny_target(), 300, config=CORPUS, batch_size=4)


def config(**changes):
    quick = jspec.TrainConfig(arch_options={"taps": (0, 1, 2)}, steps=10, batch_tokens=256, unroll=2, draft_vocab=20)
    return replace(quick, **{"features": "compute", "recipe": "plain"} | changes)


def random_samples(count, seed=0, longest=60):
    """With one to three spans, which may begin at once or touch each other."""
    rng, samples = np.random.default_rng(seed), []
    for number in range(count):
        size = rng.integers(8, longest)
        bounds = np.sort(rng.choice(np.arange(1, size + 1), 2 * rng.integers(1, 4), replace=False)).reshape(-1, 2)
        spans = tuple(map(tuple, bounds.tolist()))
        samples.append(jspec.CorpusSample(rng.integers(24, size=size, dtype=np.int32), spans, f"prompt {number}"))
    return samples


def rows_of(samples):
    return [sample.to_json() for sample in samples]
