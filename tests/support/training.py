import functools
from dataclasses import replace

import jspec
from tests.support.models import tiny_target

CORPUS = jspec.CorpusConfig(max_new_tokens=12, max_length=64)


@functools.cache
def tiny_corpus():
    return jspec.build_corpus(tiny_target(), 300, config=CORPUS, batch_size=4)


def config(**changes):
    quick = jspec.TrainConfig(arch_options={"taps": (0, 1, 2)}, steps=10, batch_tokens=256, unroll=2, draft_vocab=20)
    return replace(quick, **{"features": "compute"} | changes)
