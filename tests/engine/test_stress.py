"""Shared prefixes, set-backs, cancels, Ctrl-C and weight updates change no request's text."""

import functools
import gc
import random
import sys
import weakref
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import jspec
from jspec.common.sharding import make_mesh
from jspec.evaluation.toy import greedy_outputs
from jspec.verifiers.rejection import Rejection
from tests.support.decoding import ENDLESS, engine_for
from tests.support.families import target_of
from tests.support.marks import slow
from tests.support.models import VOCAB, checkpoint, make_drafter, tiny_target

LONG = {"max_position_embeddings": 512}  # For several pages, and for a window with a pool of its own.
TIGHT = {"max_length": 512, "cache_tokens": 500, "prefill_chunk": 32, "smaller_batches": ()}
TREE = {"depth": 3, "width": 2, "nodes": 6, "coupled": False}


class Forgetful(Rejection):
    """Its text depends on the trees, on where rounds begin, and on its state."""

    def initial_state(self):
        return {"rounds": 0}

    def verify(self, key, position, tree, target_probs, state):
        node, token = super().verify(key, position, tree, target_probs)
        return node, jnp.where(state["rounds"] % 3 == 2, 7, token), {"rounds": state["rounds"] + 1}


class CountsCommits(jspec.NgramDrafter):
    """A plug-in whose trees depend on how the text was cut."""

    def init(self, spec):
        return super().init(spec), jnp.zeros(spec.batch, jnp.int32)

    def observe(self, state, commit):
        return super().observe(state[0], commit), state[1] + (commit.count > 0)

    def propose(self, key, state, shape, context):
        tree, _ = super().propose(key, state[0], shape, context)
        return tree.replace(valid=tree.valid & (jnp.arange(shape.nodes) <= state[1][:, None] % 3 * 2)), state


@functools.cache
def decoder_of(case):
    small = tiny_target(num_hidden_layers=1, **LONG)
    if case in ("stateful", "plug-in"):
        return jspec.build_decoder(small, "ngram" if case == "stateful" else CountsCommits(), Forgetful(), **TREE)
    if case == "mesh":
        target = jspec.load_target(checkpoint(num_hidden_layers=1, **LONG), dtype="float32", mesh=make_mesh(data=2))
        return jspec.build_decoder(target, jspec.ModelDrafter(target, target), **TREE)
    if case == "head":
        return jspec.build_decoder(tiny_target(**LONG), make_drafter("eagle+ngram", tiny_target(**LONG)), **TREE)
    target = target_of({"recurrent": "qwen3_5_text", "windowed": "gemma3_text"}[case], layers=2)
    return jspec.build_decoder(target, jspec.ModelDrafter(target, target) if case == "windowed" else "ngram", **TREE)


def text(count, seed):
    return random.Random(seed).choices(range(2, VOCAB), k=count)


def alone(engine, prompt, settings, id):
    engine.flush()
    request = engine.submit(prompt, settings, id=id)
    while engine.busy:
        engine.step()
    return request.sample()


def workload(engine):
    """Prompts with a system prompt, their second samples and their next turns, each with what it gives alone."""
    work = []
    for index, own in enumerate([3, 58, 100]):
        prompt = text(70, 0) + text(own, index + 1)
        for kind in ("first", "sample", "turn"):
            settings = replace(ENDLESS, temperature=min(len(work), 1), max_new_tokens=[90, 20, 130, 1][len(work) % 4])
            prompt = prompt + work[-2][2].token_ids + text(9, index) if kind == "turn" else prompt
            work.append((prompt, settings, alone(engine, prompt, settings, len(work))))
    return work


def step_until_ctrl_c(engine, lines):
    def count(frame, event, _):
        nonlocal lines
        if "jspec/engine/" not in frame.f_code.co_filename or frame.f_code.co_flags & 0x20:  # Not in a generator.
            return None
        if event == "line" and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return count

    tracer = sys.gettrace()
    try:
        sys.settrace(count)
        engine.step()
    except KeyboardInterrupt:
        return 1
    finally:
        sys.settrace(tracer)
    return 0


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.parametrize("case", ["stateful", *slow("head", "recurrent", "windowed", "mesh")])
def test_every_request_has_the_text_that_it_has_alone_every_page_comes_back_and_nothing_compiles(case, compilations):
    decoder, rng = decoder_of(case), random.Random(0)
    changes = {"head": {"speculate_up_to": 1, "smaller_batches": (1,)}, "mesh": {"batch_size": 6}}
    changes["recurrent"] = {"max_length": 1024}  # Which adds the narrow pass.
    engine = engine_for(decoder, **TIGHT | changes.get(case, {}))
    engine.warm_up()
    compilations.clear()
    work, requests, interrupts = workload(engine), [], 0
    engine.flush()
    held = device_bytes()
    for _ in range(700):
        if (chance := rng.random()) < 0.15 and sum(not request.done for request in requests) < 9:
            index = rng.randrange(len(work))
            requests.append(engine.submit(*work[index][:2], id=index))
        elif 0.15 < chance < 0.16 and requests:
            engine.cancel(rng.choice(requests[-6:]))
        elif 0.16 < chance < 0.18:
            interrupts += step_until_ctrl_c(engine, rng.randrange(1, 600))
        elif 0.18 < chance < 0.19:
            update = functools.partial(engine.update_weights, target=decoder.target, drafter=decoder.drafter)
            rng.choice([update, update, engine.flush, engine.release_memory])()
        else:
            engine.step()
    while engine.busy:
        engine.step()
    for request in requests:
        expected = work[request.id][2]
        cut = len(request.token_ids) if request.finish_reason == "cancelled" else None
        assert request.token_ids == expected.token_ids[:cut]
        assert len(request.token_ids) in (0, 1 + sum(request.rounds))
        assert case == "head" or request.rounds == expected.rounds[: cut and len(request.rounds)]
    stats = engine.stats
    assert {request.finish_reason for request in requests} == {"length", "cancelled"}
    assert min(stats.set_backs, stats.prefix_hits, interrupts, engine.version) > 0 and not compilations
    assert {call.shape.nodes for call in stats.calls} == ({1, 6} if case == "head" else {6})
    assert stats.pages_in_use == 0 < stats.pages_cached
    assert case != "windowed" or len(engine._scheduler.layout.pools) == 2
    engine.flush()
    finished, request, requests = [weakref.ref(request) for request in requests], None, None
    assert stats.pages_cached == 0 and device_bytes() <= held and not any(one() for one in finished)
    if case != "stateful":
        prompt, _, sample = work[0]
        assert sample.token_ids[:4] == greedy_outputs(decoder.target, [prompt], jspec.Settings(max_new_tokens=4))[0]


@pytest.mark.slow
def test_a_drafter_that_depends_on_how_its_text_is_cut_has_the_same_rounds_after_a_hit_or_a_set_back():
    engine = engine_for(decoder_of("plug-in"), **TIGHT)
    prompts = [text(70, 0) + text(own, own) for own in (3, 0, 0, 40)]
    settings = replace(ENDLESS, temperature=1, max_new_tokens=200)
    expected = [alone(engine, prompt, settings, id) for id, prompt in enumerate(prompts)]
    assert engine.generate(prompts, settings) == expected
    assert engine.stats.set_backs and engine.stats.prefix_hits


def test_new_weights_leave_no_prefix_of_the_old():
    engine, prompt = engine_for(decoder_of("stateful"), **TIGHT), text(100, 0)
    (old,) = engine.generate([prompt], ENDLESS)
    engine.update_weights(target=tiny_target(num_hidden_layers=1, seed=1, **LONG))
    new, again = engine.generate([prompt], ENDLESS) + engine.generate([prompt], ENDLESS)
    assert engine.stats.prefix_hits == 1 and old.token_ids != new.token_ids == again.token_ids


def test_a_request_that_can_never_fit_is_refused_with_the_sizes_and_the_others_go_on():
    engine = engine_for(decoder_of("stateful"), **TIGHT | {"cache_tokens": 100})
    refused = engine.submit(text(120, 0), ENDLESS)
    assert "has 120 tokens and may gain 24, but the cache holds 128. Raise cache_tokens" in refused.error
    assert not engine.busy and engine.submit(text(104, 0), ENDLESS).error is None and engine.busy
