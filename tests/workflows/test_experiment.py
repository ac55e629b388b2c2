import shutil
import time

import pytest

import jspec
from jspec.evaluation.recordings import list_recordings
from jspec.heads import shipped
from jspec.storage.files import write_json
from jspec.workflows import experiment
from jspec.workflows.grid import distinguish, read_experiment
from jspec.workflows.options import MethodOptions
from tests.support.faults import interrupted
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("one_batch_size")
NGRAM = 'drafter = "ngram"\ncoupled = false\n'  # One program then serves every temperature.
TRAINED = '[corpus]\n[train]\narch_options.taps = [0, 1]\n[bench]\ndrafter = "eagle"\n'
DRAFTER = """
import dataclasses, jax.numpy as jnp, jspec

@dataclasses.dataclass(frozen=True)
class Config:
    token: int = 6

class Same(jspec.Drafter):
    def __init__(self, config: Config): self.config = config
    def init(self, spec): return jnp.zeros(spec.batch, jnp.int32)
    def observe(self, state, commit): return commit.next_token
    def propose(self, key, state, shape, sampling):
        return jspec.Tree.chain(jnp.full((len(state), shape.nodes), self.config.token)), state
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "prompts.txt").write_text("a big cab\nab ab ab\nlemon\n")

    def write(text):
        shared = f'target = "{checkpoint(num_hidden_layers=1)}"\nprompts = "prompts.txt"\n'
        shared += "max_new_tokens = 12\nbatch_size = 1\n"
        (tmp_path / "x.toml").write_text(shared + text)
        return tmp_path / "x.toml"

    return write


@pytest.fixture
def ran(monkeypatch):
    """The record of each cell that really runs."""
    cells, bench = [], experiment.bench
    monkeypatch.setattr(experiment, "bench", lambda run, *rest: cells.append(run) or bench(run, *rest))
    return cells


@pytest.mark.parametrize("draft", ['draft = "head"', ""], ids=["named", "shipped"])
def test_a_head_runs_first_so_that_one_recording_serves_all_cells(draft, write, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "heads_for", lambda _: {"shipped@1": tmp_path / "head"})
    jspec.save_head(random_head(tiny_target(num_hidden_layers=1), taps=(0, 1)), tmp_path / "head")
    file = write(f'[[bench]]\ndrafter = "ngram"\n[[bench]]\ndrafter = "eagle"\n{draft}')
    results = jspec.run_experiment(file, tmp_path / "out")
    assert [run.manifest["drafter"]["name"] for run in results.values()] == ["ngram", "eagle"]
    assert len(list_recordings()) == 1


def test_only_new_or_changed_cells_run_and_a_users_source_counts(write, ran, tmp_path):
    def run(tokens):
        ran.clear()
        return jspec.run_experiment(
            write(f'drafter = "mine.py:Same"\ndrafter_options.token = {tokens}'), tmp_path / "out"
        )

    (tmp_path / "mine.py").write_text(DRAFTER)
    first = run([6, 7])
    assert [cell.manifest["drafter"]["options"] for cell in first.values()] == [{"token": 6}, {"token": 7}]
    assert all(options.replay for options in ran)
    assert len(run([7, 6, 6])) == 2 and not ran
    copy = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))
    names = list(jspec.run_experiment(copy / "x.toml", copy / "out"))
    assert names == ["mine.py:Same, token 7", "mine.py:Same, token 6"] and not ran
    (tmp_path / "mine.py").write_text(DRAFTER + "# Changed.")
    assert len(run([6])) == len(ran) == 1


def test_twice_or_killed_and_resumed_gives_identical_samples(write, tmp_path, monkeypatch):
    file = write(NGRAM + 'verifier = ["match", "rejection"]\ntemperature = 1\nseed = [0, 1]\nbaseline = false')
    interrupted(monkeypatch, jspec.Request, "sample", 14, lambda: jspec.run_experiment(file, tmp_path / "killed"))
    resumed, whole = (jspec.run_experiment(file, tmp_path / out) for out in ("killed", "whole"))
    assert {name: run.samples for name, run in resumed.items()} == {name: run.samples for name, run in whole.items()}
    assert [run.manifest["replay"] for run in whole.values()] == [True, True, False, False]


@pytest.mark.slow
def test_a_corpus_and_a_grid_of_heads_come_first(write, tmp_path):
    stages = "[corpus]\ntokens = 100\nmax_new_tokens = 12\nbatch_size = 4\n"
    stages += "[train]\nsteps = [0, 2]\nunroll = 2\nbatch_tokens = 64\narch_options.taps = [0, 1]\n"
    results = jspec.run_experiment(write(stages + '[bench]\ndrafter = ["ngram", "eagle"]'), tmp_path / "out")
    assert list(results) == ["ngram", "eagle, steps 0", "eagle, steps 2"]
    assert len({run.manifest["drafter"]["weights"] for run in results.values()}) == 3
    jspec.write_report(tmp_path / "out")
    assert (tmp_path / "out/plots/against_steps.png").exists()


def test_cells_can_be_named_and_their_folders_say_what_they_hold(write, tmp_path):
    file = write(NGRAM + '[[bench]]\nname = "Ours/v2"\n[[bench]]\nname = "Sampled"\ntemperature = [0.5, 1]')
    assert list(jspec.run_experiment(file, tmp_path / "out")) == [
        "Ours/v2", "Sampled, temperature 0.5", "Sampled, temperature 1",
    ]  # fmt: skip
    folders = sorted(folder.name[:-17] for folder in (tmp_path / "out/cells").iterdir())
    assert folders == ["sampled-temperature-0.5", "sampled-temperature-1", "v2"]


def test_a_finished_experiment_writes_nothing_and_keeps_the_users_files(write, tmp_path):
    def times():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*.json*")}

    first = jspec.run_experiment(write(NGRAM), tmp_path / "out")
    write_json(tmp_path / "out/features/mine.json", {})
    before = times()
    assert jspec.run_experiment(write(NGRAM), tmp_path / "out") == first and times() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature = 1", "Did you mean 'temperature'"),
        ("[bench]\nnode = 8", r"key in \[bench\] 'node'. Did you mean 'nodes'"),
        ('drafter = "ngram"\ndrafter_options.bredth = 2', "Did you mean 'drafter_options.breadth'"),
        ('drafter = "ngram"\ndepth = "four"', "'depth' must be int"),
        ('drafter = "ngram"\ndepth = 4\nwidth = [4, 1]\nnodes = 16', "cell 'ngram, width 1'.*at most 5 nodes"),
        (TRAINED + "depth = 2\nwidth = 2\nnodes = 9", "cell 'eagle'.*at most 7 nodes"),
        (TRAINED + "drafter_options.draft_vocab = 0", "draft_vocab must be at least 1"),
        ("depth = 3", "no drafter beside it takes it"),
        ("seed = []", "empty list"),
        ("seed = ", "not valid UTF-8 TOML"),
    ],
)
def test_mistakes_are_found_before_anything_runs(write, tmp_path, text, message):
    with pytest.raises(jspec.JspecError, match=message):
        jspec.run_experiment(write(text), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def swept(key, count):
    return f"{key} = {list(range(1, count + 1))}\n"


TOO_LARGE = {
    "a method's option": ('drafter = "ngram"\n' + swept("seed", 1000) + swept("drafter_options.max_match", 1000)),
    "many tables": 'drafter = "ngram"\n' + swept("seed", 1000) + "[[bench]]\n" * 1000,
    "heads by cells": 'drafter = "head"\n' + swept("seed", 1000) + "[corpus]\n[train]\n" + swept("steps", 1000),
    "three lists": swept("seed", 2000) + swept("top_k", 2000) + swept("trace", 2000),
}
TOO_DEEP = {
    "lists": "stop = " + "[" * 500 + "]" * 500,
    "lists that parse": "stop = " + "[" * 100 + "]" * 100,
    "tables": "drafter_options = " + "{a = " * 500 + "1" + "}" * 500,
    "a dotted key": "drafter_options" + ".a" * 200_000 + " = 1",
    "a quoted key": "[drafter_options" + " . 'a'.\"b\"" * 50_000 + "]",
}
BEYOND_LIMITS = {name: (text, "more than 5,000 cells") for name, text in TOO_LARGE.items()}
BEYOND_LIMITS |= {name: (text, "more than 32 deep") for name, text in TOO_DEEP.items()}
BEYOND_LIMITS |= {
    "bytes": ("#" * 1_000_001, "larger than 1 MB"),
    "values": (swept("end_tokens", 20_001), "more than 20,000 values"),
    "digits": ("seed = " + "9" * 5000, "not valid UTF-8 TOML"),
    "repeats": ("repeats = 1_000_000", "from 1 to 1,000"),
}


@pytest.mark.parametrize("case", BEYOND_LIMITS)
def test_a_file_beyond_a_limit_is_refused_at_once(write, tmp_path, case):
    (text, message), started = BEYOND_LIMITS[case], time.process_time()
    with pytest.raises(jspec.JspecError, match=message):
        jspec.run_experiment(write(text), tmp_path / "out")
    assert time.process_time() - started < 5 and not (tmp_path / "out").exists()


def test_an_experiment_at_the_limit_is_read(write):
    text = 'drafter = "ngram"\n' + swept("seed", 50) + swept("drafter_options.max_match", 100)
    assert len(distinguish(read_experiment(write(text)).cells)) == 5000


@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/*.toml")), ids=lambda file: file.name)
def test_the_projects_experiment_files_are_valid(file):
    assert read_experiment(file).cells


def test_a_wired_head_passes_the_check_before_training():
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3}
    target = jspec.load_target(checkpoint(vocab_size=128, num_hidden_layers=1, **sizes), layers=False)
    training = jspec.TrainConfig(arch="eagle3", arch_options={"taps": (0, 1), "wired": True}, draft_vocab=96)
    assert experiment._trial_decoder(MethodOptions(drafter="head"), training, target).drafter.head.config.wired
