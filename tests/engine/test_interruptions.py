"""Ctrl-C, callbacks that raise, flushes and threads cost no request its text."""

import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import pytest

import jspec
from jspec.engine.policy import Fixed
from tests.support.decoding import ENDLESS, engine_for
from tests.support.models import random_prompts

PROMPTS = random_prompts(6, seed=3, longest=30)
SETTINGS = [
    replace(ENDLESS, temperature=index % 2, max_new_tokens=24 - 4 * index, stop=("qq", "a<end>")) for index in range(6)
]


def submit(engine, index):
    return engine.submit(PROMPTS[index], SETTINGS[index], id=index)


@functools.cache
def undisturbed():
    return engine_for("ngram").generate(PROMPTS, SETTINGS)


def engine_with(**hooks):
    usual = engine_for("ngram", smaller_batches=(1,))
    return jspec.Engine(usual.decoder, usual.config, **hooks)


def run_through(engine, error):
    """The requests that `step` returned, and how often it raised."""
    returned, raised = set(), 0
    while engine.busy:
        try:
            returned.update(engine.step())
        except error:
            raised += 1
    return returned, raised


def failing(function, error, every):
    calls = itertools.count(1)

    def sometimes(*arguments):
        if next(calls) % every == 0:
            raise error
        return function(*arguments)

    return sometimes


def test_ctrl_c_at_any_line_of_a_step():
    expected, finished, struck, requests = undisturbed(), [], set(), []
    engine = engine_with(on_finish=lambda request, state, row: finished.append(request))

    def strike_at_a_new_line(frame, event, _):
        name = frame.f_code.co_filename
        if "jspec/engine/" not in name and not name.endswith("text_stream.py"):
            return None
        if event == "line" and (name, frame.f_lineno) not in struck:
            struck.add((name, frame.f_lineno))
            raise KeyboardInterrupt
        return strike_at_a_new_line

    quiet_steps, tracer = 0, sys.gettrace()
    while quiet_steps < 40:
        if all(request.done for request in requests[-6:]):  # In waves, so that the batch also shrinks and grows.
            requests += [submit(engine, index) for index in range(6)]
        try:
            sys.settrace(strike_at_a_new_line)
            engine.step()
            quiet_steps += 1
        except KeyboardInterrupt:
            quiet_steps = 0
        finally:
            sys.settrace(tracer)
        if len(struck) % 3:  # Otherwise, the next Ctrl-C may strike while the engine recovers from this one.
            engine.step()
    run_through(engine, ())
    assert len(struck) > 200 and len(set(finished)) == len(finished)
    for request in requests:
        sample, own = request.sample(), expected[request.id]
        assert (sample.token_ids, sample.text, sample.finish_reason) == (own.token_ids, own.text, own.finish_reason)
        assert len(request.token_ids) == len(request.logprobs) == 1 + sum(request.rounds)


@pytest.mark.parametrize("where", ["wait", "hand-out", "on_finish", "choose", "record"])
def test_an_interruption_outside_a_program_changes_not_even_the_rounds(where, monkeypatch):
    expected, finished, policy = undisturbed(), [], Fixed(engine_for("ngram").decoder.shape)

    def on_finish(request, state, row):
        finished.append(request)
        assert state.sequences.outputs()[row][: len(request.token_ids)] == request.token_ids
        if where == "on_finish":
            raise KeyboardInterrupt

    places = {"wait": (jax, "block_until_ready", 2), "hand-out": (jspec.Request, "extend", 19)}
    if place := (places | {name: (policy, name, 2) for name in ("choose", "record")}).get(where):
        owner, name, every = place
        monkeypatch.setattr(owner, name, failing(getattr(owner, name), KeyboardInterrupt, every))
    engine = engine_with(policy=policy, on_finish=on_finish)
    requests = [submit(engine, index) for index in range(6)]
    returned, raised = run_through(engine, KeyboardInterrupt)
    assert raised and [request.sample() for request in requests] == expected
    assert returned == set(requests) == set(finished) and len(finished) == engine.stats.finished == 6


def test_after_the_device_fails_its_work_is_done_again(monkeypatch):
    expected, engine = undisturbed(), engine_for("ngram")
    requests = [submit(engine, index) for index in range(6)]
    failure = RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    monkeypatch.setattr(jax, "block_until_ready", failing(jax.block_until_ready, failure, 9))
    with pytest.raises(jspec.JspecError, match=r"batch_size \(now 4\) or max_length \(now 64\)"):
        run_through(engine, ())
    monkeypatch.undo()
    run_through(engine, ())
    assert [request.token_ids for request in requests] == [sample.token_ids for sample in expected]


def test_an_interrupted_generate_leaves_no_requests_behind():
    def on_finish(request, state, row):
        raise KeyError

    engine = engine_with(on_finish=on_finish)
    with pytest.raises(KeyError):
        engine.generate(PROMPTS, SETTINGS)
    assert not engine.busy and engine.stats.finished == 6


def test_a_callback_may_use_the_engine():
    def on_finish(request, state, row):
        if len(requests) < 6:
            requests.append(submit(engine, len(requests)))
            engine.flush()

    engine = engine_with(on_finish=on_finish)
    requests = [submit(engine, 0), submit(engine, 1)]
    run_through(engine, ())
    assert [request.token_ids for request in requests] == [sample.token_ids for sample in undisturbed()]


@pytest.mark.parametrize("call", ["flush", "update_weights", "release_memory", "warm_up", "generate", "stream"])
def test_step_returns_a_request_that_ended_during_another_call(call):
    engine = engine_for("ngram")
    request = engine.submit([6], replace(ENDLESS, max_new_tokens=2))
    engine.step()
    assert not request.done
    if call == "generate":
        engine.generate([[7]], ENDLESS)
    elif call == "stream":
        list(engine.stream(engine.submit([7], ENDLESS)))
    else:
        getattr(engine, call)()
    assert request.done and engine.busy and engine.step() == [request] and not engine.busy


def test_a_stream_keeps_its_tail_when_its_request_ends_while_another_is_read():
    engine = engine_for("ngram")
    first, second = (engine.stream(submit(engine, index)) for index in (1, 0))
    head = next(first)
    assert "".join(second) == undisturbed()[0].text
    assert head != head + "".join(first) == undisturbed()[1].text and not engine.busy


def test_another_engines_request_cannot_be_streamed():
    with pytest.raises(jspec.JspecError, match="another engine"):
        list(engine_for("ngram").stream(submit(engine_for("ngram"), 0)))


def test_threads_may_submit_stream_step_and_flush_at_once():
    expected, engine = undisturbed(), engine_for("ngram")
    with ThreadPoolExecutor(6) as threads:
        texts = [threads.submit(lambda at: "".join(engine.stream(submit(engine, at))), at % 6) for at in range(18)]
        for turn in itertools.takewhile(lambda _: not all(text.done() for text in texts), range(100_000)):
            engine.flush() if turn % 20 == 5 else engine.step()
    assert [text.result() for text in texts] == [sample.text for sample in expected] * 3
