"""A folder never gives the results of another run, and never refuses its own."""

import collections
import dataclasses
import datetime
import fractions
import importlib
import json
import math
import re
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import optax
import pyarrow
import pytest
import safetensors.numpy
import scipy.sparse
from flax import nnx

import jspec
from jspec.cli import main
from jspec.common.options import flat_fields
from jspec.heads.eagle import Eagle1
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.identity import describe
from jspec.models.family_table import FAMILIES
from jspec.storage import identity
from jspec.storage.files import Format
from jspec.storage.fingerprints import fingerprint
from jspec.storage.migrations.identities import upgrade_method, upgrade_target
from jspec.workflows.options import Run
from tests.support.models import checkpoint, random_head
from tests.support.paths import edit_json, read_rows, write_rows
from tests.support.plug_ins import LOGITS_FUNCTIONS

pytestmark = pytest.mark.usefixtures("one_batch_size")
PLUG_IN = """
import jspec, helper
from jspec.drafters.plain import NoDrafter
SCALE = {"trust": 1}
class Mine(NoDrafter):
    def __init__(self, bias=0):
        self.bias = bias
    def observe(self, state, commit):
        return commit.next_token * SCALE["trust"] + helper.offset()
"""
RULE = """
import dataclasses, jspec
@dataclasses.dataclass(frozen=True)
class Config:
    bonus: float = 1
class Rule(jspec.Growth):
    def __init__(self, config: Config):
        self.config = config
    def priority(self, candidates, shape):
        return candidates.scores + self.config.bonus * candidates.depth
"""


def changes(first, second):
    return identity.differences(json.loads(json.dumps(describe(first))), describe(second))


def test_drafter_objects_differ_by_any_option(target):
    head = random_head(target)

    def decoder(confidence=None, breadth=64):
        parts = jspec.EagleDrafter(head, confidence), jspec.NgramDrafter(jspec.NgramConfig(breadth=breadth))
        return jspec.build_decoder(target, jspec.MergedDrafter(*parts))

    assert changes(decoder(), decoder()) == []
    assert changes(decoder(), decoder(confidence=0.5)) == ["drafter.state.first.min_confidence was None and is now 0.5"]
    assert changes(decoder(), decoder(breadth=2)) == ["drafter.state.second.breadth was 64 and is now 2"]


def test_a_plug_ins_code_counts_wherever_it_lies(target, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper.py").write_text("def offset():\n    return 0\n")
    (tmp_path / "mine.py").write_text(PLUG_IN)
    mine, seen = importlib.import_module("mine"), []

    def is_new(drafter):
        described = describe(jspec.build_decoder(target, jspec.MergedDrafter(drafter, jspec.NgramDrafter())))
        seen.append(identity.digest(described))
        return seen.count(seen[-1]) == 1

    assert is_new(mine.Mine()) and not is_new(mine.Mine()) and is_new(mine.Mine(bias=1))
    mine.SCALE["trust"] = 2
    assert is_new(mine.Mine())
    (tmp_path / "helper.py").write_text("def offset():\n    return 10\n")
    assert is_new(mine.Mine())  # The file has changed, and the old code still runs.
    importlib.reload(sys.modules["helper"])
    assert is_new(mine.Mine())
    for code, expected in ((PLUG_IN, True), (PLUG_IN, False), (PLUG_IN.replace("] +", "] -"), True)):
        exec(code, cell := {"__name__": "a notebook"})
        assert is_new(cell["Mine"]()) == expected
    del sys.modules["mine"], sys.modules["helper"]


class Holder:
    def __init__(self, value):
        self.value = value


class Queue(collections.deque):
    pass


# Each makes a value from a number.
ATTRIBUTES = {
    "range": range,
    "deque": lambda n: collections.deque([n]),
    "own deque": lambda n: Queue([n]),
    "sparse": lambda n: scipy.sparse.csr_array(n * np.eye(2)),
    "regex": lambda n: re.compile("a" * n),
    "fraction": lambda n: fractions.Fraction(1, n),
    "set of fractions": lambda n: {fractions.Fraction(1, n), fractions.Fraction(1, 9)},
    "bytearray": bytearray,
    "date": lambda n: datetime.date(2000, 1, n),
    "generator": np.random.default_rng,
    "rngs": nnx.Rngs,
    "function in C": lambda n: (math.exp, math.log)[n - 1],
    "closure": lambda n: optax.linear_schedule(0, n, 10),
    "wide integers": lambda n: np.array([n << 40]),
    "table": lambda n: pyarrow.table({"a": [n]}),
    "with a lock": lambda n: collections.deque([threading.Lock(), sys.stderr, n]),
    "with a lambda": lambda n: collections.deque([lambda: n]),
}


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_an_attribute_of_any_type_counts(kind, capsys):
    first, same, other = (fingerprint(Holder(ATTRIBUTES[kind](n))) for n in (1, 1, 2))
    stored = json.loads(json.dumps(first))
    assert identity.is_same(stored, same) and not identity.is_same(stored, other)
    assert not capsys.readouterr().err


def test_a_run_stays_finished_if_its_jspec_knew_an_attribute_only_by_class():
    now = fingerprint(Holder(re.compile("a")))
    stored = {"state": {"class": "Holder", "value": "Pattern"}, "code": now["code"]}
    upgrade_method({"drafter": stored})
    assert identity.is_same(stored, now)


@pytest.mark.parametrize(
    ("held", "plans", "is_forgiven"),
    [
        ({"class": "Qwen3", "attributes": "0" * 16}, None, True),
        ({"class": "PlannedLayer", "attributes": "0" * 16}, {}, True),
        ([{"class": "PlannedLayer", "attributes": "0" * 16}], {}, True),
        ("0" * 16, {}, True),
        ({"class": "DecoderLayer", "attributes": "0" * 16}, None, False),
        (3, {}, False),
    ],
)
def test_an_old_run_stays_finished_if_its_plug_in_held_parts_that_have_other_classes_now(held, plans, is_forgiven):
    def method(value, code="mine"):
        return {"state": {"class": "Mine", "held": value}, "code": code}

    stored, now = method(held), {"class": "DecoderLayer", "attributes": "1" * 16}
    upgrade_method({"drafter": stored}, {"config": {"family": "Qwen3", "layer_plans": plans}})
    assert identity.is_same(stored, method(now)) == is_forgiven
    assert not identity.is_same(stored, method(now, code="edited"))


def test_an_attribute_that_cannot_be_hashed_is_never_taken_to_be_unchanged(capsys):
    holder = Holder(n for n in range(3))
    assert not identity.is_same(fingerprint(holder), fingerprint(holder))
    assert "holds a generator that cannot be pickled" in capsys.readouterr().err


def test_a_plug_in_that_holds_the_target_has_a_steady_identity(target):
    assert fingerprint(Holder(target)) == fingerprint(Holder(jspec.load_target(checkpoint())))


OWN_MODEL = """
from jspec.models.families.llama import Llama as BuiltIn
class Llama(BuiltIn):
    def logits(self, hidden):
        return 2 * super().logits(hidden)
"""


def test_a_users_own_model_counts_by_its_code_and_attributes(target, monkeypatch):
    def load(code=OWN_MODEL, **options):
        exec(code, cell := {"__name__": "a notebook"})
        monkeypatch.setitem(FAMILIES, "llama", cell["Llama"])
        return jspec.load_target(checkpoint(), **options)

    def is_same(first, second):
        return identity.is_same(json.loads(json.dumps(first.identity())), second.identity())

    own_activation = jspec.load_target(checkpoint())
    own_activation.layers[1].mlp.activation = lambda x: x
    mine, with_attribute = load(), load()
    with_attribute.banned = range(3)
    assert is_same(mine, load(layers=False)) and not is_same(target, own_activation)
    for other in (target, load(OWN_MODEL.replace("2 *", "3 *")), with_attribute):
        assert not is_same(mine, other) and not is_same(other, mine)
    earlier = mine.identity() | {"config": identity.without(mine.architecture(), "own_parts")}
    upgrade_target(earlier)
    assert identity.is_same(earlier, mine.identity())


def test_a_folder_that_holds_no_work_yet_takes_other_settings(tmp_path):
    identity.claim(tmp_path / "run.json", Format(1), {"code": "with a bug"})
    (tmp_path / "metrics.jsonl").touch()
    identity.claim(tmp_path / "run.json", Format(1), {"code": "fixed"})
    (tmp_path / "metrics.jsonl").write_text("{}")
    with pytest.raises(jspec.JspecError, match="source code of your own method has changed"):
        identity.claim(tmp_path / "run.json", Format(1), {"code": "edited"})


def test_an_architecture_given_as_a_class_is_stored_by_name():
    assert jspec.TrainConfig(arch=Eagle1).arch == "jspec.heads.eagle:Eagle1"


def test_a_new_option_orphans_nothing_unless_it_is_set():
    newer = dataclasses.make_dataclass("Newer", [("added", int | None, None)], bases=(jspec.Settings,), frozen=True)
    stored = json.loads(json.dumps(identity.options_of(jspec.Settings())))
    assert identity.differences(stored, identity.options_of(newer())) == []
    assert identity.differences(stored, identity.options_of(newer(added=0))) == ["added was None and is now 0"]


def change_a_weight(folder):
    tensors = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    name = next(name for name in tensors if "down_proj" in name)
    safetensors.numpy.save_file(tensors | {name: tensors[name] * 1.01}, f"{folder}/model.safetensors")


def edit(path, **values):
    return lambda: edit_json(Path(path), **values)


def edit_head(**options):
    def change():
        notes = json.loads(Path("head/config.json").read_text())["jspec"]
        edit_json(Path("head/config.json"), jspec=notes | {"options": notes["options"] | options})

    return change


# Each change, under the words that a refusal must have. Those of the target also call for a new recording.
FILES = {
    "target.config.rope.theta": edit("target/config.json", rope_parameters={"rope_type": "default", "rope_theta": 9.0}),
    "target.config.norm_eps": edit("target/config.json", rms_norm_eps=0.1),
    "target.config.max_positions": edit("target/config.json", max_position_embeddings=63),
    "target.end_tokens": edit("target/generation_config.json", eos_token_id=[1, 9]),
    "target.tokenizer_steps.normalizer": edit("target/tokenizer.json", normalizer={"type": "Lowercase"}),
    "target.tokenizer_steps.decoder": edit("target/tokenizer.json", decoder=None),
    "target.tokenizer_steps.named_tokens": edit("target/tokenizer_config.json", bos_token="<bot>"),
    "target.chat_template": lambda: Path("target/chat_template.jinja").write_text("{{ messages[0].content }}"),
    "target.weights": lambda: change_a_weight("target"),
    "drafter.weights": lambda: change_a_weight("head"),
    "head.layer.rope.theta": edit("head/config.json", rope_theta=9.0),
    "head.layer.norm_eps": edit("head/config.json", rms_norm_eps=0.1),
    "head.taps": edit_head(taps=[0]),
    "head.options.norm_output": edit_head(norm_output=True),
    "prompts.digest": lambda: write_rows(Path("prompts.jsonl"), [{"prompt": "ok", "category": "a"}] * 2),
    "algorithms.sampling": lambda: identity.ALGORITHMS.update(sampling=2),
}
FLAGS = {
    "target": "./other", "dtype": "bfloat16", "data_parallel": "2", "tensor_parallel": "2", "system": "be",
    "chat_template": "none", "thinking": "True", "drafter": "eagle", "draft": "other-head", "depth": "2", "width": "3",
    "nodes": "5", "verifier": "typical", "kernel": "pallas", "drafter_options": "--drafter.min-match 2",
    "temperature": "1", "top_k": "2", "top_p": "0.5", "repetition_penalty": "2", "seed": "1", "max_new_tokens": "3",
    "stop": "a", "end_tokens": "9", "logprobs": "", "batch_size": "2", "max_length": "32", "prefill_chunk": "4",
    "rounds_per_call": "1", "overlap": "--no-overlap", "speculate_up_to": "1", "adaptive": "", "max_queue": "9",
    "generation_config": "", "prompts": "fewer.jsonl", "limit": "1", "subset": "1",
    "spread": "--subset 1 --spread", "category": "a", "replay": "",
    "trace": "1", "baseline": "--baseline", "control_flow": "unrolled", "growth": "rule.py:Rule",
    "growth_options": "--growth rule.py:Rule --growth.bonus 2",
    "repeats": "2", "scorer": "exact", "likelihood": "", "diagnose": "off",
    "coupled": "--coupled --temperature 1", "truncate": "", "rope_scaling": "2", "column": "category",
    "verifier_options": "--verifier typical --verifier.delta 0.1",
    "node_budget": "8", "logits_function": "ban.py:Ban", "samples": "2", "cache_tokens": "4096",
    "share_prefixes": "False",
    "logits_function_options": "--logits-function ban.py:Ban --logits-function.token 4",
}  # fmt: skip
BENCH = (
    "bench --target target --prompts prompts.jsonl --drafter eagle+ngram --draft head --max-new-tokens 6 --no-baseline"
)
EXPERIMENT = 'target = "target"\nprompts = "prompts.jsonl"\ndrafter = "eagle"\ndraft = "head"\nmax_new_tokens = 6\n'


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("finished"))
        for name, seed in (("target", 0), ("other", 1)):
            shutil.copytree(checkpoint(num_hidden_layers=1, num_key_value_heads=2, seed=seed), name)
        with Path("target/chat_template.jinja").open("a") as template:
            template.write("{{ 'a' if enable_thinking }}")
        edit_json(Path("target/generation_config.json"), repetition_penalty=1.2)
        jspec.save_head(random_head(jspec.load_target("target"), taps=(1,)), "head")
        jspec.save_head(random_head(jspec.load_target("target"), seed=1, taps=(1,)), "other-head")
        rows = [{"prompt": "Hi", "category": "a", "answer": "1"}, {"prompt": "a Big cab", "category": "b"}]
        write_rows(Path("prompts.jsonl"), rows), write_rows(Path("fewer.jsonl"), rows[:1])
        Path("rule.py").write_text(RULE)
        Path("ban.py").write_text(LOGITS_FUNCTIONS)
        Path("run.toml").write_text(EXPERIMENT + 'recordings = "recordings"\ndiagnose = "off"\n')
        assert main(f"{BENCH} --out bench".split()) == main(["run", "run.toml", "--out", "run"]) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    monkeypatch.setattr(identity, "ALGORITHMS", dict(identity.ALGORITHMS))


@pytest.mark.slow
@pytest.mark.usefixtures("copy")
@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_gives_fresh_results_or_a_refusal_that_names_it(name, capsys):
    FILES[name]()
    for line in (f"{BENCH} --out bench", "bench --repeat bench --out again"):
        assert main(line.split()) == 2 and f"{name} was" in capsys.readouterr().err
    (results,) = jspec.run_experiment("run.toml", "run").values()
    assert re.search(f"Running it again: .*{name} was", capsys.readouterr().err)
    assert len(list(Path("recordings").iterdir())) == 1 + (not name.startswith(("head", "drafter")) or "taps" in name)
    assert main(f"{BENCH} --drafter eagle --batch-size 2 --out live".split()) == 0
    assert [sample.to_json() for sample in results.samples] == read_rows("live/samples.jsonl")


def test_every_option_is_tried():
    """But for those that change no result."""
    elsewhere = flat_fields(HiddenStatesConfig).keys()  # tests/hidden_states has these.
    assert flat_fields(Run).keys() - FLAGS.keys() - elsewhere == {"recordings", "bad_rows", "smaller_batches"}


@pytest.mark.slow
@pytest.mark.usefixtures("copy")
@pytest.mark.parametrize("name", FLAGS)
def test_a_changed_option_is_refused_by_name(name, capsys):
    flag = FLAGS[name] if FLAGS[name].startswith("--") else f"--{name.replace('_', '-')} {FLAGS[name]}"
    assert main(f"{BENCH} {flag} --out bench".split()) == 2
    aliases = {
        "generation_config": "repetition_penalty",
        "drafter_options": "min_match",
        "verifier_options": "delta",
        "growth_options": "bonus",
        "logits_function_options": "logits_function",
        "rope_scaling": "rope",
        "draft": "drafter.weights",
    }
    aliases |= dict.fromkeys(("limit", "subset", "spread", "category", "column"), "prompts") | dict.fromkeys(
        ("data_parallel", "tensor_parallel"), "mesh"
    )
    assert aliases.get(name, name) in capsys.readouterr().err.partition("made with other settings")[2]
