"""Mistakes in a new mixer are named, and none gives wrong tokens. Nothing here compiles a model."""

from dataclasses import dataclass

import numpy as np
import pytest
from flax import nnx

import jspec
from jspec.cache.attention import CachedAttention

MASK, STATE = np.ones((1, 1, 1), bool), jspec.RecurrentState(np.zeros((1, 4)))


class Unfinished(jspec.Mixer):
    def __init__(self, index):
        if index is not None:
            self.index = index


@dataclass(frozen=True)
class Plan:
    index: int | None
    attribute = "unfinished"

    def build(self, sizes, index, rngs):
        return Unfinished(self.index)


def run(entry):
    cache = jspec.KVCache((entry,), np.zeros(1, np.int32), "xla")
    return Unfinished(0)(np.zeros((1, 1, 4)), np.zeros((1, 1)), CachedAttention(cache, MASK))


@pytest.mark.parametrize("index", [None, 0])
def test_a_mixer_must_keep_its_layers_number(index):
    plan = jspec.LayerPlan(jspec.LayerConfig(4, 4, 1, 1, 4), mixer=Plan(index))
    with pytest.raises(jspec.JspecError, match=r"Unfinished must set `index`.*here 1"):
        jspec.DecoderLayer(plan, 1, nnx.Rngs(0))


@pytest.mark.parametrize("entry", [STATE.final, (STATE, STATE.final), {"sum": STATE.final}])
def test_an_array_that_the_cache_would_never_advance_is_refused(entry):
    with pytest.raises(jspec.JspecError, match="outside a `RecurrentState`"):
        run(entry)


@pytest.mark.parametrize("entry", [STATE, (STATE, STATE)])
def test_a_missing_pass_is_named(entry):
    with pytest.raises(NotImplementedError, match="Unfinished must define `over_tree`"):
        run(entry)
