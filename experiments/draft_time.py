"""A block head's drafting time at two depths, with random weights: python experiments/draft_time.py [TARGET]"""

import statistics
import sys
import time

import jax
from flax import nnx

import jspec
from jspec.decode import propose
from jspec.evaluation.tables import Table
from jspec.heads.block import BlockHead, DFlashConfig

target, rows = jspec.load_target(*sys.argv[1:]), []
draft = jax.jit(propose)
for layers in (1, 5):
    vocabulary = jax.numpy.arange(min(8192, target.vocab_size))
    drafter = BlockHead(DFlashConfig(layers=layers), target, vocabulary, nnx.Rngs(0)).drafter()
    for width in (1, 8):
        decoders = [
            jspec.build_decoder(target, drafter, depth=depth, width=width, nodes=None if width == 1 else 32)
            for depth in (3, 15)
        ]
        states = [jspec.start(decoder, [[1] * 200], jspec.Settings()) for decoder in decoders]
        states = [
            state.replace(drafter=state.drafter.replace(cache=state.drafter.cache.advance(200))) for state in states
        ]
        times = [[], []]
        for _ in range(60):  # The two take turns, so that a noisy machine slows both alike.
            for decoder, state, own in zip(decoders, states, times, strict=True):
                started = time.perf_counter()
                jax.block_until_ready(draft(decoder, state))
                own.append(1000 * (time.perf_counter() - started))
        shallow, deep = map(statistics.median, times)
        rows.append([layers, "chain" if width == 1 else "32 nodes", shallow, deep, deep / shallow])
Table("Median milliseconds to draft", ["layers", "tree", "depth 3", "depth 15", "ratio"], rows).print()
