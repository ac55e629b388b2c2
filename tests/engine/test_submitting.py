"""Whatever would fail later is refused when the request is made."""

import dataclasses
import json

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.core.sequences import Sequences
from tests.support.decoding import ENDLESS, engine_for, greedy
from tests.support.models import checkpoint, tiny_target

HUGE = "a b c" * 3_000_000
NO_NUMBERS = [None, "1", b"1", [1], {}, 1j, True, float("nan"), float("inf"), -float("inf"), np.ones(2)]
BAD_SETTINGS = {
    "temperature": [*NO_NUMBERS, -1, 1e39],
    "top_k": [*NO_NUMBERS, -1, 2.5, 2**31],
    "top_p": [*NO_NUMBERS, 0, 1e-50, 1.1],
    "repetition_penalty": [*NO_NUMBERS, 0, 1e-50, 1e39],
    "seed": [*NO_NUMBERS, 0.5, 2**600],
    "max_new_tokens": [*NO_NUMBERS, 0, 2.5],
    "stop": [None, 5, "", b"a", [5], ["a", None], [["a"]], "\udce9"],
    "end_tokens": ["1", b"1", 1.5, ["</s>"], [None], [[1]], [True], range(9)],
    "logprobs": [None, "no", 5, [True]],
    "truncate": [None, "no", 5, [True]],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(jspec.Settings)])
def test_a_bad_setting_is_refused_by_name(name):
    for value in BAD_SETTINGS[name]:
        with pytest.raises(jspec.JspecError, match=name):
            jspec.Settings(**{name: value})


def test_settings_may_come_from_numpy_and_are_kept_as_plain_values():
    given = np.float32(0.5), np.int64(3), np.array(0.25), 2, np.uint64(2**63), 1e3, ["a"], np.array([1, 2]), np.True_, 0
    settings = jspec.Settings(*given)
    assert settings == jspec.Settings(0.5, 3, 0.25, 2, 2**63, 1000, "a", (1, 2), True, False)
    assert jspec.Settings(**json.loads(json.dumps(dataclasses.asdict(settings)))) == settings
    assert Sequences.of([5], settings, 8, 0, 0).limit == 8


def test_a_bad_request_comes_back_at_once_and_disturbs_no_other():
    engine = engine_for("ngram")
    good = engine.submit(np.array([6, 7]), ENDLESS, turn=np.int64(1))
    prompts = [None, 3, b"\x06", {6}, iter([6]), [6.0], [True], ["a"], [[6]], np.ones((1, 2), int), np.array(6)]
    prompts += [[{"role": "user", "content": "a"}, 6]]
    bad = [(engine.submit(prompt), "A prompt is") for prompt in prompts]
    bad += [(engine.submit(row), "no prompt") for row in ({6: 7}, {"role": "user", "content": "a"})]
    bad += [(engine.submit([id]), "outside 0 to 23") for id in (-1, 24, 2**70)]
    bad += [(engine.submit([6], jspec.Settings(end_tokens=[id])), "end_tokens has") for id in (-1, 24, 2**70)]
    bad += [(engine.submit([6], settings), "jspec.Settings") for settings in ({"seed": 1}, {}, 5)]
    bad += [(engine.submit([6], turn=turn), "turn must") for turn in (None, "1", 0.5)]
    bad += [(engine.submit(range(10**12)), "at most 16,777,216 ids"), (engine.submit(HUGE), "MB of text")]
    for request, cause in bad:
        assert request.finish_reason == "error" and cause in request.sample().error
    while engine.busy:
        assert set(engine.step()) <= {good}
    assert good.token_ids == greedy([6, 7])


def test_generate_refuses_a_huge_prompt_even_to_truncate_it(capsys):
    assert main(["generate", HUGE, "--target", str(checkpoint()), "--truncate"]) == 2
    said = capsys.readouterr().err
    assert "MB of text" in said and len(said) < 1000


BRIEF = jspec.Settings(max_new_tokens=5, end_tokens=())
ASKED = [0, 2, 7, 8, 1, 3]  # <s><user>ab<end><bot>
FORMS = {
    "text": lambda: "ab",
    "messages": lambda: [{"role": "user", "content": "ab"}],
    "ids": lambda: ASKED,
    "array": lambda: np.array(ASKED),
    "row": lambda: {"prompt": "ab"},
    "Prompt": lambda: jspec.Prompt("mine", ("ab",)),
    "Prompt of ids": lambda: jspec.Prompt(3, prompt_ids=tuple(ASKED)),
    "load_prompts": lambda: jspec.load_prompts([{"turns": ["ab"]}])[0],
}


def _by_submit(engine, prompt):
    request = engine.submit(prompt, BRIEF)
    while engine.busy:
        engine.step()
    return request.text


def _by_start(engine, prompt):
    row = jspec.start(engine.decoder, [prompt], BRIEF).sequences
    return tiny_target().tokenizer.decode(greedy(row.tokens[0, : row.length[0]].tolist(), 5))


TAKERS = {
    "submit": _by_submit,
    "generate": lambda engine, prompt: engine.generate(iter([prompt]), BRIEF)[0].text,
    "stream": lambda engine, prompt: "".join(engine.stream(prompt, BRIEF)),
    "start": _by_start,
    "evaluate": lambda engine, prompt: jspec.evaluate(engine.decoder, [prompt], BRIEF, engine.config).samples[0].text,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("taker", TAKERS)
def test_whatever_takes_prompts_takes_every_form(taker, form):
    engine = engine_for("none", smaller_batches=())
    assert TAKERS[taker](engine, FORMS[form]()) == tiny_target().tokenizer.decode(greedy(ASKED, 5))


def test_generate_replies_to_every_turn_as_evaluate_does():
    engine, settings = engine_for("none", smaller_batches=()), dataclasses.replace(BRIEF, temperature=1)
    prompts = [jspec.Prompt("two", ("ab", "cd"), "talk"), jspec.Prompt("one", ("ef",))]
    samples = engine.generate(prompts, settings)
    assert [(one.id, one.turn, one.category) for one in samples] == [
        ("two", 0, "talk"),
        ("two", 1, "talk"),
        ("one", 0, None),
    ]
    assert samples == jspec.evaluate(engine.decoder, prompts, settings, engine.config).samples
    assert "as `earlier`" in engine.submit(prompts[0], turn=1).error
    assert "no turn after" in engine.submit(prompts[1], earlier=samples[2:]).error


def test_closing_the_stream_of_a_prompt_cancels_it():
    engine = engine_for("ngram")
    stream = engine.stream("ab", ENDLESS)
    assert next(stream)
    stream.close()
    assert not engine.busy
