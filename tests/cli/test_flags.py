"""Every flag of the commands that make things, given on the command line. test_identity.py has those of `bench`."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import jspec
from jspec.cli import main
from jspec.cli.corpus import Corpus
from jspec.cli.generate import Generate
from jspec.cli.parsing import parse, read_flags
from jspec.cli.train import Train
from jspec.common.options import flat_fields, group, to_flat
from jspec.heads import shipped
from jspec.heads.eagle import Eagle3Config
from jspec.models.generation_config import requested_settings
from jspec.models.weights import weights_digest
from jspec.workflows.grid import record_of
from jspec.workflows.options import MethodOptions
from tests.support.heads import shipping
from tests.support.models import checkpoint, deep_checkpoint, random_head
from tests.support.paths import edit_json, write_rows
from tests.support.training import tiny_corpus

pytestmark = pytest.mark.usefixtures("one_batch_size")
CORPUS = {
    "tokens": 30, "max_new_tokens": 9, "max_length": 60, "temperature": 0.5, "own_prompts": 0.2, "keep_replies": True,
    "seed": 2, "prompts": "rows.jsonl", "batch_size": 2, "kernel": "xla", "feature_folder": "features",
    "feature_taps": [0, 1, 2], "system": "be", "chat_template": "chat.jinja", "thinking": "True", "top_k": 9,
    "top_p": 0.9, "repetition_penalty": 1.1, "stop": "qq", "end_tokens": [1], "loop_filter": False,
    "column": "messages", "bad_rows": "skip", "shard": "0/1", "generation_config": True, "prefill_chunk": 8,
    "samples": 2, "cache_tokens": 256,
}  # fmt: skip
TRAIN = {
    "arch": "eagle3", "steps": 2, "batch_tokens": 128, "accumulate": 2, "row_length": 64, "unroll": 2,
    "unroll_decay": 0.5, "draft_vocab": 20, "sampled_vocab": 18, "loss": "sharpened", "input_noise": 0.1,
    "optimizer": "muon", "learning_rate": 0.01, "weight_decay": 0.1, "features": "cache", "feature_folder": "features",
    "remat": "True", "kernel": "xla", "validation_samples": 1, "validate_every": 2, "checkpoint_every": 1,
    "tensorboard": True, "seed": 1, "corpus": ["corpus", "corpus"], "weights": [2, 1], "warmup_steps": 1,
    "lr_schedule": "linear", "clip_norm": 0.5, "betas": [0.8, 0.9], "validation_prompts": "rows.jsonl",
    "validation_depth": 2, "validation_width": 2, "validation_nodes": 5, "anchors": 9, "system": "be",
    "chat_template": "chat.jinja", "thinking": "True", "target_temperature": 0.8, "own_tree_width": 2,
    "own_tree_nodes": 4,
}  # fmt: skip
ARCH = {
    "taps": [0, 1, 2], "own_lm_head": True, "norm_before_residual": True, "norm_before_fc": True, "fc_norm": True,
    "norm_output": True, "norm_logits": False, "kv_heads": 2, "rope_theta": 99.0, "wired": False, "layers": 2,
    "windows": [0, 64],
}  # fmt: skip
# These are given below, or in the tests of sharding and profiling.
ELSEWHERE = {"target", "dtype", "out", "init", "arch_options", "data_parallel", "tensor_parallel", "hosts", "profile"}
# tests/training and tests/models have these.
ELSEWHERE |= {"rope_scaling", "epochs", "wandb", "recipe", *flat_fields(jspec.HiddenStatesConfig)}
ELSEWHERE |= {"endpoint", "endpoint_model", *flat_fields(jspec.Endpoint), *flat_fields(MethodOptions)} - {"kernel"}


def flags(values, prefix=""):
    for name, value in values.items():
        yield f"--{prefix}{'no-' if value is False else ''}{name.replace('_', '-')}"
        yield from () if isinstance(value, bool) else map(str, value if isinstance(value, list) else [value])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("options", "given"), [(Corpus, CORPUS), (Train, TRAIN), (Eagle3Config, ARCH)])
def test_no_flag_is_left_out(options, given):
    assert flat_fields(options).keys() - ELSEWHERE == given.keys()


# These decide no result, or only through a hash. Each must reach the function that does the work.
NOT_STORED = {
    "corpus": {"tokens", "prompts", "batch_size", "kernel", "feature_folder", "feature_taps", "column", "bad_rows",
               "shard", "prefill_chunk", "cache_tokens"},
    "train": {"features", "feature_folder", "remat", "kernel", "validate_every", "checkpoint_every", "tensorboard",
              "validation_prompts"},
}  # fmt: skip


def as_flag(value):
    return [str(one) for one in (value if isinstance(value, list | tuple) else [value])]


@pytest.mark.slow
def test_each_flag_reaches_what_is_stored():
    template = (checkpoint() / "chat_template.jinja").read_text() + "{{ 'a' if enable_thinking }}"
    Path("chat.jinja").write_text(template)
    chats = [
        [{"role": "user", "content": word}, {"role": "assistant", "content": word * 2}]
        for word in ("hi", "cab", "big", "ok", "lemon")
    ]
    write_rows(Path("rows.jsonl"), [{"messages": chat} for chat in chats])
    common = "--target", str(checkpoint()), "--dtype", "float32"
    with (
        mock.patch("jspec.workflows.corpus_options.build_corpus", wraps=jspec.build_corpus) as write,
        mock.patch("jspec.cli.train.train", wraps=jspec.train) as train,
        mock.patch.object(jspec.Corpus, "mix", wraps=jspec.Corpus.mix) as mix,
        mock.patch("jspec.workflows.options.requested_settings", wraps=requested_settings) as asked,
    ):
        assert main(["corpus", *common, *flags(CORPUS), "--out", "corpus"]) == 0
        assert main(["train", *common, *flags(TRAIN), *flags(ARCH, "arch."), "--out", "head"]) == 0
    corpus, training = (
        json.loads(Path(path).read_text())["settings"] for path in ("corpus/corpus.json", "head/training.json")
    )
    written = inspect.signature(jspec.build_corpus).bind(*write.call_args.args, **write.call_args.kwargs).arguments
    target, _, config = train.call_args.args
    found = {
        "corpus": corpus | corpus["target"] | {name: written[name] for name in NOT_STORED["corpus"]},
        "train": training | {name: getattr(config, name) for name in NOT_STORED["train"]},
        "arch": training["arch_options"],
    }
    found["corpus"]["generation_config"] = asked.called
    found["train"] |= {name: target.identity()[name] for name in ("system", "chat_template", "thinking")}
    found["train"] |= {"corpus": len(mix.call_args.args[0]), "weights": mix.call_args.args[1]}
    expected = {
        "corpus": CORPUS | {"chat_template": template, "shard": (0, 1)},
        "train": TRAIN | {"chat_template": template, "corpus": 2, "weights": [2.0, 1.0]},
        "arch": ARCH,
    }
    assert {part: {name: as_flag(found[part].get(name)) for name in own} for part, own in expected.items()} == {
        part: {name: as_flag(value) for name, value in own.items()} for part, own in expected.items()
    }
    assert (
        Path("head/checkpoints/1").is_dir()
        and any(Path("head/tensorboard").iterdir())
        and any(Path("features").iterdir())
    )


@dataclasses.dataclass(frozen=True)
class Part:
    size: int = 1
    added: float | None = None
    """A new option."""
    hidden: int = 2


@dataclasses.dataclass(frozen=True)
class Command:
    part: Part = group(Part, "size", "added", size=3)


def test_a_field_is_all_that_a_flag_a_key_and_a_manifest_need(capsys):
    assert read_flags(Command, "try", []) == {} and read_flags(Command, "try", ["--size", "3"]) == {"size": 3}
    command = parse(Command, "try", ["--added", "0.5"])
    assert command == Command(Part(3, 0.5)) == record_of({"added": 0.5}, Command)
    assert to_flat(command) == {"size": 3, "added": 0.5}
    with pytest.raises(SystemExit):
        parse(Command, "try", ["--help"])
    shown = capsys.readouterr().out
    assert "A new option." in shown and "(default: 3)" in shown and "hidden" not in shown


def test_a_default_that_is_typed_wins_over_the_targets_generation_config():
    edit_json(shutil.copytree(checkpoint(), Path("target")) / "generation_config.json", repetition_penalty=1.2)
    line = ["hi", "--target", "target", "--generation-config"]
    for flags, expected in (([], 1.2), (["--repetition_penalty=1"], 1)):
        assert parse(Generate, "generate", line + flags).settings.repetition_penalty == expected


def test_a_corpus_takes_a_drafters_flags():
    with mock.patch("jspec.workflows.corpus_options.build_corpus") as write:
        assert main(f"corpus --target {checkpoint()} --tokens 9 --drafter ngram --nodes 4 --out corpus".split()) == 0
    decoder = write.call_args.kwargs["decoder"]
    assert (type(decoder.drafter), decoder.shape.nodes) == (jspec.NgramDrafter, 4)


@pytest.mark.parametrize("init", ["start", "shipped"])
def test_a_warm_start(init, monkeypatch, capsys):
    target = jspec.load_target(deep_checkpoint())
    monkeypatch.setattr(shipped, "FOLDER", shipping("some/name"))
    jspec.save_head(random_head(target, seed=1, fc_norm=True), "start")
    tiny_corpus().save("corpus")
    line = f"train --target {deep_checkpoint()} --corpus corpus --init {init} --steps 0"
    assert main(f"{line} --out head".split()) == 0
    expected = jspec.load_head(shipped.FOLDER / "head@1" if init == "shipped" else init, target)
    assert weights_digest(jspec.load_head("head", target)) == weights_digest(expected)
    assert main(f"{line} --arch.wired --out other".split()) == 2 and "wired cannot be set" in capsys.readouterr().err
