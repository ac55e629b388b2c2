"""`export --for` and `check --for`. Programs that print their arguments stand in for the engines."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jspec
from jspec.cli import main
from jspec.common.pytrees import Notes
from jspec.deploy.check import check_head
from jspec.deploy.engines import ENGINES
from jspec.deploy.engines import advice as training_advice
from jspec.deploy.export import export_for
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.assistant import Assistant, AssistantConfig
from jspec.heads.block import DSparkConfig
from jspec.heads.eagle import Eagle1Config, Eagle3, Eagle3Config
from jspec.heads.formats.reading import TAPS_KEY
from jspec.heads.formats.writing import head_tensors
from jspec.heads.mtp import MtpConfig
from tests.support.blocks import SCALED, SMALL, random_block_head
from tests.support.families import family, target_of
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import edit_json

AWKWARD = """it's a "$HOME" `x`; b"""
DFLASH = {"arch": "dflash", "taps": (2, 5), "vocabulary": False}
DFLASH2 = DFLASH | {"arch": "dflash2"}
DSPARK = DFLASH | {"arch": "dspark"}
EVERY = " ".join(ENGINES)
# A head's options, the engines that run it, and what the others advise. From each engine's source.
HEADS = {
    "plain": ({}, EVERY, ""),
    "whole vocabulary": ({"vocabulary": False, "own_lm_head": True}, EVERY, ""),
    "tap 0": ({"taps": (0, 3, 7)}, "vllm llama.cpp", "--arch.taps 1 3 7"),
    "tap L": ({"taps": (1, 3, 8)}, "vllm", "--arch.taps 1 3 7"),
    "taps out of order": ({"taps": (4, 2, 5)}, "", "--arch.taps 2 4 5"),
    "two taps": ({"taps": (1, 3)}, "vllm sglang", "--arch.taps 2 4 5"),
    "one tap": ({"taps": (3,)}, "vllm", "--arch.taps 2 4 5"),
    "fc_norm": ({"fc_norm": True}, "vllm sglang", "without --arch.fc-norm"),
    "norm_before_fc": ({"norm_before_fc": True}, "vllm sglang llama.cpp", "without --arch.norm-before-fc"),
    "norm_before_residual": ({"norm_before_residual": True}, "vllm llama.cpp", "without --arch.norm-before-residual"),
    "norm_output": ({"norm_output": True}, "vllm sglang", "without --arch.norm-output"),
    "no final norm": ({"norm_logits": False}, "", "without --arch.no-norm-logits"),
    "two layers": ({"layers": 2}, "vllm sglang", "--arch.layers 1"),
    "window": ({"windows": (16,)}, "vllm", "without --arch.windows"),
    "eagle1": ({"arch": "eagle1"}, "sglang", "with --arch.no-bias|no code for the architecture eagle1"),
    "eagle1 with no bias": ({"arch": "eagle1", "bias": False}, "vllm", "without --arch.no-bias|--arch eagle3 or"),
    "dflash": (DFLASH, EVERY, ""),
    "dflash reduced": (DFLASH | {"vocabulary": True}, "vllm", "--draft-vocab 24"),
    "dflash mixed": (DFLASH | {"windows": (6, 0)}, "vllm sglang", "without --arch.windows"),
    "dflash causal": (DFLASH | {"causal": True}, "vllm sglang llama.cpp", "without --arch.causal"),
    "dflash shifted": (DFLASH | {"shifted": True}, "vllm", "--arch dspark"),
    "dflash scaled": (DFLASH | {"output_multiplier": 2}, "", "without --arch.output-multiplier"),
    "dflash2": (DFLASH2 | {"windows": (6, 0)}, "vllm sglang llama.cpp", "--arch eagle3 or dflash"),
    "dflash2 scaled": (DFLASH2 | SCALED, "vllm llama.cpp", "without --arch.input-embedding-scale|--arch eagle3 or"),
    "dflash2 reduced": (DFLASH2 | {"vocabulary": True}, "", "--draft-vocab 24|--arch eagle3 or dflash"),
    "dspark": (DSPARK, "vllm sglang llama.cpp", "--arch eagle3 or dflash"),
    "dspark reduced": (DSPARK | {"vocabulary": True}, "vllm llama.cpp", "--draft-vocab 24|--arch eagle3 or dflash"),
}


@pytest.fixture(scope="module")
def target():
    return tiny_target(num_hidden_layers=8)


def head_with(target, options):
    return (random_block_head if options.get("arch") in SMALL else random_head)(target, **options)


@pytest.mark.parametrize(("options", "engines", "advice"), HEADS.values(), ids=HEADS)
def test_an_engine_gets_the_whole_head_or_advice(target, options, engines, advice, tmp_path):
    head = head_with(target, options)
    for engine in ENGINES:
        if engine not in engines.split():
            with pytest.raises(jspec.JspecError, match=advice):
                export_for(head, target, engine, tmp_path / engine)
            assert not (tmp_path / engine).exists()
            continue
        export_for(head, target, engine, tmp_path / engine)
        loaded = jspec.load_head(tmp_path / engine, target)
        for name, value in vars(head.config).items():
            assert name in ("own_lm_head", "gamma", "confidence_with_markov") or getattr(loaded.config, name) == value
        for name, tensor in head_tensors(head).items():
            np.testing.assert_array_equal(head_tensors(loaded)[name], tensor)
        assert check_head(tmp_path / engine, engine=engine).problems == []


@pytest.mark.parametrize("name", ["norm_before_residual", "eagle1", "dflash mixed", "dspark reduced"])
def test_check_refuses_what_export_refuses(target, name, tmp_path):
    options, engines, advice = HEADS[name]
    jspec.save_head(head_with(target, options), tmp_path)
    for engine in ENGINES:
        problems = " ".join(check_head(tmp_path, engine=engine).problems)
        assert not problems if engine in engines.split() else re.search(advice, problems)


def test_a_trained_head_is_checked_against_its_targets_tokenizer_with_no_weights_read(target, tmp_path):
    head, identity = head_with(target, {}), target.identity()
    for tokenizer, problems in ((identity["tokenizer"], 0), ("other", 1)):
        head.notes = nnx.static(Notes(target=identity | {"tokenizer": tokenizer}))
        jspec.save_head(head, tmp_path / tokenizer)
        assert len(jspec.check_head(tmp_path / tokenizer, target.origin.name).problems) == problems


def test_advice_names_only_real_options():
    configs = Eagle1Config, Eagle3Config, DSparkConfig, MtpConfig, AssistantConfig
    options = {field.name.replace("_", "-") for config in configs for field in dataclasses.fields(config)}
    assert set(re.findall(r"--arch\.(?:no-)?([a-z-]+)", str(training_advice._OPTIONS))) <= options


@pytest.mark.parametrize(
    ("format", "options", "changes", "engine", "problem"),
    [
        ("specforge", {}, {}, "openvino", "reads the taps [3, 5, 6], and jspec [2, 4, 5]"),
        ("specforge", {"taps": (3, 5, 6)}, {}, "openvino", None),
        ("speculators", {"taps": (3, 5, 6)}, {}, "openvino", "only the architecture"),
        ("specforge", {"taps": (1, 3, 7)}, {TAPS_KEY: ...}, "llama.cpp", "reads the taps [2, 4, 5]"),
        ("speculators", DFLASH, {}, "llama.cpp", "fails on a DFlash head"),
        ("speculators", DFLASH, {}, "sglang", "does not read speculators' format"),
        ("speculators", DFLASH, {"sliding_window_non_causal": False}, "vllm", "full layers causal"),
        ("dflash", DFLASH, {"causal": True}, "sglang", "takes causal as False"),
        ("dflash", DFLASH | {"windows": (6, 6)}, {"causal": False}, "vllm", "takes causal as True in layer 0"),
        ("speculators", DFLASH | {"windows": (6, 6)}, {"sliding_window_non_causal": ...}, "vllm", "causal as False"),
        ("dflash", DFLASH2, {"output_multiplier": 2}, "sglang", "output_multiplier only in dflash_config"),
        ("dflash", DFLASH2, {"output_multiplier": 2}, "llama.cpp", None),
        ("speculators", DFLASH2, {"conv_kernel_size": ...}, "vllm", "no default for conv_kernel_size"),
        ("speculators", DFLASH2, {}, "llama.cpp", "fails on a DFlash head"),
        ("safeailab", {"arch": "eagle1"}, {}, "sglang", "LlamaForCausalLMEagle"),
    ],
)
def test_other_tools_files_are_checked_as_they_are(target, format, options, changes, engine, problem, tmp_path):
    jspec.export_head(head_with(target, options), target, format, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    found = check_head(tmp_path, engine=engine).problems
    assert problem in found[0] and f"export --for {engine}" in found[0] if problem else found == []


def test_a_map_of_the_whole_vocabulary_is_left_out_for_vllm(target, tmp_path):
    jspec.export_head(random_head(target, vocabulary=False), target, "specforge", tmp_path / "first")
    export_for(jspec.load_head(tmp_path / "first", target), target, "vllm", tmp_path / "second")
    assert check_head(tmp_path / "second", engine="vllm").problems == []


def test_a_users_own_architecture_is_refused_without_running_it(target, tmp_path, capsys):
    class Mine(Eagle3):
        pass

    jspec.save_head(head := Mine(Eagle3Config(), target, None, nnx.Rngs(0)), tmp_path / "head")
    with pytest.raises(jspec.JspecError, match="no code for the architecture Mine"):
        export_for(head, target, "vllm", tmp_path / "out")
    assert main(f"check {tmp_path}/head --for sglang".split()) == 1 and "--arch eagle3" in capsys.readouterr().out
    assert main(f"export {tmp_path}/head --for vllm --out {tmp_path}/out".split()) == 2
    assert "--arch eagle3" in capsys.readouterr().err


def test_a_layer_that_only_other_tools_train_is_refused(target, tmp_path):
    head = Eagle3(Eagle3Config(), target, None, nnx.Rngs(0), replace(target.layer_config, qk_norm=True))
    with pytest.raises(jspec.JspecError, match=r"q/k norm\. Train a new head"):
        export_for(head, target, "llama.cpp", tmp_path)


def test_a_target_whose_layers_an_engine_cannot_tap(tmp_path):
    target = jspec.load_target(checkpoint(family="qwen2", num_hidden_layers=8), layers=False)
    export_for(head := random_head(target), target, "sglang", tmp_path / "sglang")
    with pytest.raises(jspec.JspecError, match="cannot tap the layers of a qwen2 model"):
        export_for(head, target, "llama.cpp", tmp_path / "out")


def test_an_mtp_layer_must_follow_its_engine(target, tmp_path):
    with pytest.raises(jspec.JspecError, match="no MTP layer for a llama model"):
        export_for(ARCHITECTURES["mtp"](MtpConfig(), target, nnx.Rngs(0)), target, "vllm", tmp_path)
    folder = shutil.copytree(checkpoint(family="qwen2"), tmp_path / "mimo")
    edit_json(folder / "config.json", model_type="mimo", num_nextn_predict_layers=1)
    mimo = jspec.load_target(folder, layers=False)
    head = ARCHITECTURES["mtp"](MtpConfig("vllm"), mimo, nnx.Rngs(0))
    for engine, advice in {"sglang": "--arch.convention sglang", "llama.cpp": "no MTP layer for a mimo"}.items():
        with pytest.raises(jspec.JspecError, match=advice):
            export_for(head, mimo, engine, tmp_path / "out")
    export_for(head, mimo, "vllm", tmp_path / "out")
    assert "model.embed_tokens.weight" in safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert check_head(tmp_path / "out", engine="vllm").problems == []


@pytest.mark.parametrize(
    ("name", "engines"), [("deepseek_v3", "vllm sglang"), ("glm4_moe_lite", "vllm sglang llama.cpp")]
)
def test_an_mtp_layer_on_latent_attention_goes_to_the_engines_that_have_it(name, engines, tmp_path):
    for engine in ENGINES:
        options = {"convention": "vllm" if engine == "vllm" else "sglang"}
        head = jspec.build_decoder(target := target_of(name), "mtp", drafter_options=options).drafter.head
        if engine in engines.split():
            export_for(head, target, engine, tmp_path / engine)
            assert check_head(tmp_path / engine, str(family(name)[0]), engine).problems == []
        else:
            with pytest.raises(jspec.JspecError, match=r"no MTP layer for a deepseek_v3|no code for the architecture"):
                export_for(head, target, engine, tmp_path / engine)


def test_an_assistant_is_refused_by_an_engine_that_would_draft_otherwise(tmp_path):
    head = Assistant(
        AssistantConfig(**Assistant.audit_options | {"clusters": 0}), target := target_of("gemma4_text"), nnx.Rngs(0)
    )
    for engine, reason in {"llama.cpp": "one position later", "openvino": "no code for the architecture"}.items():
        with pytest.raises(jspec.JspecError, match=reason):
            export_for(head, target, engine, tmp_path)


def commands_of(script, *arguments):
    """The words of each command that a script runs."""
    programs = script.parent.parent / "programs"
    programs.mkdir(exist_ok=True)
    for name in ("vllm", "python", "llama-server", "convert_hf_to_gguf.py", "optimum-cli", "jspec"):
        (programs / name).write_text(f"""#!/bin/sh\nprintf '%s\\t' {name} "$@"; echo\n""")
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:{os.defpath}", "PORT": "8123"}
    printed = subprocess.check_output(["sh", script, *arguments], env=environment, text=True)
    return [line.split("\t")[:-1] for line in printed.splitlines()]


def after(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize("engine", ENGINES)
def test_scripts_pass_awkward_paths_whole_and_listen_on_loopback(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint(num_hidden_layers=8), AWKWARD)
    target = jspec.load_target(AWKWARD, layers=False)
    scripts = export_for(random_head(target), target, engine, "first")
    out = (tmp_path / "first").rename(tmp_path / f"moved {AWKWARD}")
    for script in scripts:
        assert str(tmp_path / AWKWARD) in commands_of(out / script)[0]
    [server] = commands_of(out / "serve.sh", "--more", "a b")
    assert server[-6:] == ["--host", "127.0.0.1", "--port", "8123", "--more", "a b"]
    local, served, _ = commands_of(out / "measure.sh")
    assert after("--draft", local) == str(out) and after("--endpoint", served) == "http://127.0.0.1:8123"


def test_scripts_have_the_engines_own_words_for_the_tree(target, tmp_path):
    def server(engine, options, **tree):
        export_for(head_with(target, options), target, engine, out := tmp_path / str(len(os.listdir(tmp_path))), **tree)
        return commands_of(out / "serve.sh")[0]

    vllm = server("vllm", {}, depth=3)
    assert json.loads(after("--speculative-config", vllm)) == {
        "method": "eagle3",
        "model": ".",
        "num_speculative_tokens": 3,
    }
    assert after("--per-request-spec-decode-metrics", vllm) == "detailed"
    tree = "--speculative-num-steps 5 --speculative-eagle-topk 4 --speculative-num-draft-tokens 20"
    assert tree in " ".join(server("sglang", {}, depth=5, nodes=20))
    assert after("--speculative-num-draft-tokens", server("sglang", DFLASH)) == "4"
    assert after("--speculative-num-draft-tokens", server("sglang", DSPARK)) == "5"
    assert "draft-dflash2 --spec-draft-n-max 3" in " ".join(server("llama.cpp", DFLASH2))
    assert "draft-dflash --spec-draft-n-max 3" in " ".join(server("llama.cpp", DFLASH))


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({}, "--for vllm --width 2", "only chains"),
        ({}, "--for vllm --nodes 9", "has 5 nodes"),
        ({}, "--for sglang --depth 0", "at least 1"),
        (DFLASH, "--for sglang --depth 2", "trained to predict 3 tokens"),
        ({}, "--for vllm --format specforge", "either --for"),
        ({}, "", "either --for"),
        ({}, "--format specforge --depth 3", "need --for"),
    ],
)
def test_no_option_is_ignored(target, options, flags, message, tmp_path, capsys):
    jspec.save_head(head_with(target, options), tmp_path / "head")
    assert main(f"export {tmp_path}/head --out {tmp_path}/out {flags}".split()) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"), [("--subset 4 --dtype float32", "no use for --"), ("--measure --for vllm", "Leave --for out")]
)
def test_check_ignores_no_option(flags, message, capsys):
    assert main(f"check shipped {flags}".split()) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("cause", [None, "taps"])
def test_check_passes_its_options_to_the_measurement(target, cause, tmp_path, monkeypatch):
    calls = []

    def measure(*arguments, **options):
        calls.append((*arguments, options))
        return SimpleNamespace(cause=cause)

    monkeypatch.setattr("jspec.evaluation.misreadings.measure_misreadings", measure)
    jspec.save_head(random_head(target), tmp_path)
    status = main(f"check {tmp_path} --measure --subset 5 --max-new-tokens 7 --system abc --arch a:B".split())
    [(head, loaded, prompts, options)] = calls
    assert (status, head, len(prompts)) == (bool(cause), str(tmp_path), 5)
    assert (loaded.origin.name, loaded.tokenizer.system) == (target.origin.name, "abc")
    assert options == {"max_new_tokens": 7, "arch": "a:B"}
