"""Several samples of each prompt: their noise, their files, and their intervals."""

import json
from dataclasses import replace

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.evaluation import evaluate as evaluating
from jspec.evaluation.metrics import Figures
from jspec.training.plan import _split
from tests.support.faults import interrupted
from tests.support.models import checkpoint, tiny_target
from tests.support.paths import read_rows
from tests.support.servers import serving
from tests.support.training import CORPUS, rows_of

pytestmark = pytest.mark.usefixtures("one_batch_size")
CONFIG = jspec.EngineConfig(batch_size=4, prefill_chunk=8)
SAMPLED = jspec.Settings(temperature=1.0, max_new_tokens=8, end_tokens=())
PROMPTS = [
    jspec.Prompt("two", ("ab", "cd")),
    jspec.Prompt(1, ("abab",)),
    jspec.Prompt(2, ("e",)),
    jspec.Prompt(3, ("f",)),
]


def method():
    return jspec.build_decoder(tiny_target(num_hidden_layers=1), "ngram", nodes=4, coupled=False)


def texts(samples):
    return [(one.id, one.sample_index, one.turn, one.prompt_ids, one.token_ids) for one in samples]


def test_each_sample_has_its_own_text_and_the_first_is_that_of_a_run_with_one(tmp_path, monkeypatch):
    run = method(), PROMPTS, SAMPLED, CONFIG
    one = jspec.evaluate(*run, out=tmp_path / "one")
    three = jspec.evaluate(*run, samples=3, trace=15, diagnose="off")
    assert [key[:3] for key in texts(three.samples)[:7]] == [
        *(("two", i, t) for i in range(3) for t in (0, 1)),
        (1, 0, 0),
    ]
    assert [sample for sample in three.samples if not sample.sample_index] == one.samples
    assert len({tuple(sample.token_ids) for sample in three.samples}) == 15 == len(three.traces)
    for first, second in zip(three.samples[:6:2], three.samples[1:6:2], strict=True):
        assert f"<bot>{first.text}<end>" in run[0].target.tokenizer.decode(second.prompt_ids, special=True)
    assert texts(jspec.Engine(method(), CONFIG).generate(PROMPTS, SAMPLED, samples=3)) == texts(three.samples)
    assert [row["sample_index"] for row in three.rows()[:4]] == [0, 0, 1, 1]

    def resumable():
        return jspec.evaluate(*run, samples=3, out=tmp_path / "three")

    interrupted(monkeypatch, evaluating, "append_line", 7, resumable)
    assert resumable().samples == three.samples == jspec.Results.load(tmp_path / "three").samples
    assert jspec.evaluate(*run, samples=1, out=tmp_path / "one").samples == one.samples
    with pytest.raises(jspec.JspecError, match="samples was None and is now 3"):
        jspec.evaluate(*run, samples=3, out=tmp_path / "one")
    with pytest.raises(jspec.JspecError, match="another number of samples"):
        jspec.evaluate(*run, samples=3, baseline=one)
    for bad in (0, 2.5, 10**6):
        with pytest.raises(jspec.JspecError, match="samples must be"):
            jspec.evaluate(*run, samples=bad)


def test_an_experiment_replays_the_samples_of_a_live_run_and_a_repeat_draws_them_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (json.dumps({"id": prompt.id, "turns": prompt.turns}) for prompt in PROMPTS)
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    (tmp_path / "grid.toml").write_text(
        f'target = "{checkpoint(num_hidden_layers=1)}"\n[[bench]]\n'
        'prompts = "prompts.jsonl"\ndrafter = "ngram"\nnodes = 4\n'
        "coupled = false\ntemperature = 1.0\nmax_new_tokens = 8\nbatch_size = 4\nprefill_chunk = 8\nsamples = [1, 3]\n"
    )
    one, three = jspec.run_experiment("grid.toml", "grid").values()
    live = jspec.evaluate(method(), PROMPTS, replace(SAMPLED, end_tokens=None), CONFIG, samples=3)
    assert three.manifest["replay"] and three.samples == live.samples and len(one.samples) == 5
    assert {row["sample_index"] for row in jspec.Diagnosis(three).rounds()} == {0, 1, 2}
    (folder,) = (tmp_path / "grid/cells").glob("*samples-3*")
    assert main(["bench", "--repeat", str(folder), "--out", "again", "--factor", "step=3", "--factor", "by=me"]) == 0
    assert jspec.Results.load("again").factors == {"step": 3, "by": "me"}
    assert jspec.Results.load("again").samples == live.samples


def test_a_server_is_asked_for_each_sample_with_its_own_seed(target, tmp_path, monkeypatch, capsys):
    def add_counts(body, ids, response):
        counts = {"num_spec_steps": len(ids) - 1, "num_accepted_draft_tokens": 0, "num_spec_tokens": 3}
        response["metrics"] = {"speculative_decoding": counts}

    def seeds(ask):
        server.requests.clear()
        ask()
        return {body["seed"] for body in server.requests if body["temperature"]}

    def bench(*flags):
        line = f"bench --target {checkpoint()} --prompts {tmp_path}/p.jsonl --endpoint {server.url} --max-new-tokens 8"
        assert main([*line.split(), "--out", str(tmp_path / "_".join(flags)), *flags]) == 0

    def corpus(samples):
        config = jspec.CorpusConfig(temperature=1.0, max_new_tokens=8, samples=samples)
        return jspec.build_corpus(target, None, PROMPTS, config, endpoint=jspec.Endpoint(server.url))

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "p.jsonl").write_text('{"turns": ["abc", "def"]}\n{"prompt": "ghi"}\n')
    with serving("vllm", target) as server:
        server.decorate = add_counts
        one, three = (seeds(lambda n=n: bench("--temperature=1", f"--samples={n}")) for n in (1, 3))
        assert one < three and (len(one), len(three)) == (3, 9)
        rows = read_rows(tmp_path / "--temperature=1_--samples=3/samples.jsonl")
        assert [(row["sample_index"], row["turn"]) for row in rows[:6]] == [(i, t) for i in range(3) for t in (0, 1)]
        assert "copies" not in capsys.readouterr().err
        bench("--samples=2")
        assert "are copies" in capsys.readouterr().err
        one, three = (seeds(lambda n=n: corpus(n)) for n in (None, 3))
        assert one < three and (len(one), len(three)) == (5, 15)


def test_a_corpus_has_every_sample_however_it_is_split_or_extended(target, tmp_path):
    def build(samples, tokens=None, prompts=tuple("abcde"), keep_replies=False, **options):
        config = replace(CORPUS, temperature=1.0, samples=samples, end_tokens=(), keep_replies=keep_replies)
        return jspec.build_corpus(target, tokens, prompts, config, batch_size=4, **options)

    whole = build(3)
    assert rows_of(whole[::3]) == rows_of(build(None)) and len({one.token_ids.tobytes() for one in whole}) == 15
    assert len(build(3, whole[:4].tokens, out=tmp_path / "grown")) == 4
    assert rows_of(build(3, out=tmp_path / "grown")) == rows_of(whole)
    build(3, out=tmp_path / "parts", shard=(1, 2))
    assert rows_of(build(3, out=tmp_path / "parts", shard=(0, 2))) == rows_of(whole)
    assert len(build(3, prompts=[jspec.Prompt(0, ("a",), replies=("b",)), "c"], keep_replies=True)) == 1 + 3
    trained_on, _ = _split(whole.samples, 4, target)
    assert rows_of(jspec.Corpus(trained_on)) == rows_of(whole[6:])
    with pytest.raises(jspec.JspecError, match="fill the corpus with copies"):
        jspec.CorpusConfig(samples=2)


def sample(id, index, rounds, turn=0):
    ids = [id] + [index] * turn
    return jspec.Sample(id, turn, None, ids, [0] * (1 + sum(rounds)), None, "length", rounds, sample_index=index)


def test_the_later_turns_of_rollouts_belong_to_their_prompt():
    corpus = jspec.Corpus.of(sample(id, index, [1], turn) for id in (5, 6) for index in (0, 1) for turn in (0, 1))
    assert [one.prompt for one in corpus] == [corpus[0].prompt] * 4 + [corpus[4].prompt] * 4 != [corpus[0].prompt] * 8


def test_copies_narrow_no_interval():
    rounds = np.random.default_rng(0).integers(1, 5, (2, 6, 9)).tolist()
    (ours, theirs), (ours_8, theirs_8) = (
        [jspec.Results([sample(id, i, own[id]) for id in range(6) for i in range(n)], {}) for own in rounds]
        for n in (1, 8)
    )
    for paired in (ours_8.minus(theirs_8), ours_8.minus(theirs)):
        assert paired.interval == pytest.approx(ours.minus(theirs).interval)
    intervals = (jspec.Results(run.samples, {"verifier": {"lossless": True}}).summary for run in (ours, ours_8))
    assert next(intervals)["acceptance_interval"] == pytest.approx(next(intervals)["acceptance_interval"])


def test_intervals_cover_the_truth_when_the_samples_of_a_prompt_are_alike():
    """Taken for 48 prompts, the same samples cover it far too seldom."""

    def run(counts, as_prompts=False):
        rows = ((id, index, own) for id, samples in enumerate(counts) for index, own in enumerate(samples))
        return [sample(8 * id + i, 0, own) if as_prompts else sample(id, i, own) for id, i, own in rows]

    rng, trials = np.random.default_rng(0), 400
    ease = rng.uniform(0.2, 0.7, (trials, 8, 1, 1))
    gain = rng.uniform(0, 0.2, ease.shape)
    better, worse = (1 + rng.binomial(4, chance, (trials, 8, 6, 4)) for chance in (ease + gain, ease))

    def coverage(estimates, truth):
        return np.mean([one.interval[0] <= truth <= one.interval[1] for one in estimates])

    ours, theirs = ([run(trial) for trial in side.tolist()] for side in (better, worse))
    assert 0.925 <= coverage((Figures.of(one).acceptance_length() for one in theirs), 2.8) <= 0.975
    paired = (jspec.Results(a, {}).minus(jspec.Results(b, {})) for a, b in zip(ours, theirs, strict=True))
    assert 0.925 <= coverage(paired, 0.4) <= 0.975
    assert coverage((Figures.of(run(one, True)).acceptance_length() for one in worse[:100].tolist()), 2.8) < 0.8
