import itertools
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest

import jspec
from jspec.cli import COMMANDS, main
from jspec.cli.generate import Generate
from jspec.cli.parsing import parse
from jspec.engine.batch import Batch
from jspec.heads import shipped
from jspec.models.weights import weights_digest
from tests.support.decoding import greedy
from tests.support.heads import shipping
from tests.support.models import checkpoint, deep_checkpoint, random_head, tiny_target
from tests.support.paths import read_rows, write_rows
from tests.support.training import tiny_corpus

pytestmark = pytest.mark.usefixtures("one_batch_size")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        line = line.replace("TINY", f"--target {checkpoint()}")
        line = line.replace("ONE_LAYER", f"--target {checkpoint(num_hidden_layers=1)}")
        capsys.readouterr()
        try:
            status = main([*line.split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help(run, command):
    status, out, _ = run(f"{command} --help")
    assert status == 0 and f"jspec {command}" in out


def test_generate_prints_the_text_and_says_where_it_ran(run, target):
    status, out, err = run(
        "generate TINY --drafter ngram --drafter.breadth 2 --max-new-tokens 9 --end-tokens", "--", "hi"
    )
    assert (status, out) == (0, target.tokenizer.decode(greedy(target.tokenizer.encode_chat("hi"), 9)) + "\n")
    assert "device cpu, dtype float32, kernel native" in err and "acceptance length" in err


@pytest.mark.parametrize(
    ("flags", "platform", "expected"),
    [
        ("", "avx2", ("eagle+ngram", 4, 0.3)),
        ("--drafter.min-confidence 0", "avx2", ("eagle+ngram", 4, 0)),
        ("--drafter ngram", "avx2", ("ngram", 4, None)),
        ("--nodes 12", "avx2", ("eagle+ngram", 12, None)),
        ("", "avx512", ("eagle+ngram", 6, 0.3)),
        ("", "gpu", ("eagle+ngram", None, None)),
        ("--target some/other", "avx2", ("none", None, None)),
    ],
)
def test_generate_takes_the_platforms_tree_unless_it_is_given_one(flags, platform, expected, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu" if platform == "gpu" else "cpu")
    monkeypatch.setattr("pallas_kernels.native.vector_path", lambda: platform)
    options = parse(Generate, "generate", ["hi", *flags.split()]).method.fastest_here()
    assert (options.drafter, options.nodes, options.drafter_options.get("min_confidence")) == expected


@pytest.mark.parametrize(("flags", "tokens"), [("", 12_288), ("--draft shipped@2", 12_288), ("--draft HEAD", None)])
def test_generate_narrows_the_vocabulary_of_a_shipped_head_only(flags, tokens, tmp_path):
    options = parse(Generate, "generate", ["hi", *flags.replace("HEAD", str(tmp_path)).split()]).method.fastest_here()
    assert options.drafter_options.get("draft_vocab") == tokens


def test_an_interpreted_kernel_and_a_lossy_verifier_say_so(run):
    status, _, err = run("generate hi ONE_LAYER --kernel pallas --verifier typical --temperature 1 --max-new-tokens 2")
    assert status == 0 and "interpreted" in err and "lossy" in err


def test_the_doctor_reports_the_machine_and_times_a_round(run):
    status, out, _ = run("doctor ONE_LAYER")
    found = {name: value.strip() for name, value in (line.split(":", 1) for line in out.splitlines())}
    assert status == 0 and found["back end of tree_attention"] == "native" and "needs a GPU" in found["check of mosaic"]
    assert "jax 0." in found["versions"] and float(found["plain step"].split()[0]) > 0 < float(
        found["round"].split()[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "scopes"),
    [
        ("generate hi TINY --drafter ngram --drafter.breadth 2 --max-new-tokens 9", "draft verify accept gather"),
        (
            "bench ONE_LAYER --prompts p.jsonl --drafter ngram --max-new-tokens 8 --no-baseline --out out",
            "draft verify accept gather",
        ),
        ("train TINY --corpus corpus --arch.taps 0 1 2 --steps 3 --out out", "draft optimizer"),
    ],
)
def test_a_profile_names_the_stages(run, tmp_path, line, scopes):
    write_rows(tmp_path / "p.jsonl", [{"prompt_ids": [6, 7, 6]}])
    tiny_corpus().save(tmp_path / "corpus")
    assert run(f"{line} --profile profile")[0] == 0
    (trace,) = (tmp_path / "profile").rglob("*.xplane.pb")
    assert [scope for scope in scopes.split() if not re.search(rf"[/(]{scope}[/)]".encode(), trace.read_bytes())] == []


def test_running_out_of_memory_names_what_to_lower(run, tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import jax.numpy as jnp\nfrom jspec.drafters.plain import NoDrafter\n"
        "class Huge(NoDrafter):\n    def init(self, spec):\n"
        "        return jnp.zeros((spec.batch, 1 << 25, 1 << 25))\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jspec.engine.sizing.free_bytes", lambda _: 1 << 60)
        status, _, err = run("generate hi TINY --drafter greedy.py:Huge")
    assert status == 2 and re.search(r"ran out of memory while decoding\. Lower .*max_length", err)


def test_a_run_is_repeated_from_its_manifest_unless_its_inputs_changed(run, tmp_path):
    prompts = write_rows(tmp_path / "p.jsonl", [{"question_id": "a", "turns": ["hi", "ok"]}, {"prompt_ids": [6, 7]}])
    line = "bench ONE_LAYER --prompts p.jsonl --drafter ngram --drafter.min-match 2 --temperature 1 --seed 3"
    assert run(f"{line} --system be --stop ab --stop cd --max-new-tokens 8 --no-baseline --out first")[0] == 0
    manifest = json.loads((tmp_path / "first/summary.json").read_text())["manifest"]
    assert manifest["drafter"]["options"]["min_match"] == 2 and manifest["settings"]["stop"] == ["ab", "cd"]
    assert run("bench --repeat first --out second")[0] == 0
    assert read_rows(tmp_path / "second/samples.jsonl") == read_rows(tmp_path / "first/samples.jsonl")
    prompts.write_text('{"prompt": "other"}')
    status, _, err = run("bench --repeat first --out third")
    assert status == 2 and "prompts.digest was" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("genrate", "Did you mean 'generate'"),
        ("generate hi --target /no/such/model", "/no/such/model is not a folder"),
        ("generate hi --target mamba", "architecture 'mamba'"),
        ("generate hi TINY --drafter eagle --draft head", "is for a target of hidden size 32 and vocabulary 64"),
        ("generate hi TINY --drafter eagle", "No head ships"),
        ("generate hi TINY --drafter ngram --draft head", "takes no --draft"),
        ("generate hi TINY --drafter ngram --depth 2 --width 2 --nodes 9", "at most 7 nodes"),
        ("generate hi TINY --drafter ngram --width 1 --nodes 16", "at most 11 nodes"),
        ("bench TINY --spread --out out", "spread needs one number of prompts"),
        (f"generate {'a' * 70} TINY", "has 74 tokens"),
        ("generate hi TINY --drafter engram", "Did you mean 'ngram'"),
        ("generate hi TINY --drafter mine.py:Mine", "no file mine.py"),
        ("generate hi TINY --tensor-parallel 64", "takes 64 devices"),
        ("bench TINY --prompts none.jsonl --out out", "no prompt file"),
        ("train TINY --corpus head --out out", "not a corpus"),
        ("tune TINY", "JAX sees no GPU"),
        ("report head", "no finished results"),
    ],
)
def test_a_mistake_gets_one_message_before_the_model_compiles(run, tmp_path, line, message, compilations):
    jspec.save_head(random_head(tiny_target(vocab_size=64, num_hidden_layers=1), taps=(0,)), tmp_path / "head")
    (tmp_path / "mamba").mkdir()
    (tmp_path / "mamba/config.json").write_text('{"model_type": "mamba"}')
    weights_digest(tiny_target())  # Looking for a head that ships hashes the weights, which is no part of the model.
    compilations.clear()
    status, out, err = run(line)
    assert (status, out, len(re.findall("^Error:", err, re.MULTILINE))) == (2, "", 1) and message in err
    assert not compilations


OPTIONS = {
    "drafter": ["", "--drafter ngram", "--drafter eagle --draft head"],
    "verifier": ["", "--verifier block", "--verifier typical"],
    "width": ["", "--width 1"],
    "policy": ["", "--adaptive", "--speculate-up-to 1"],
    "replay": ["--no-baseline", "--replay"],
}
# A drafter's two policies have one width, so that --speculate-up-to needs only trees that --adaptive has compiled.
EVERY_PAIR = [
    "--width 1 --replay",
    "--verifier block --no-baseline",
    "--verifier typical --width 1 --no-baseline",
    "--drafter ngram --replay",
    "--drafter ngram --verifier block --width 1 --no-baseline",
    "--drafter ngram --verifier typical --no-baseline",
    "--drafter ngram --adaptive --no-baseline",
    "--drafter ngram --speculate-up-to 1 --no-baseline",
    "--drafter eagle --draft head --replay",
    "--drafter eagle --draft head --verifier block --width 1 --no-baseline",
    "--drafter eagle --draft head --verifier typical --width 1 --no-baseline",
    "--drafter eagle --draft head --width 1 --adaptive --no-baseline",
    "--drafter eagle --draft head --width 1 --speculate-up-to 1 --no-baseline",
]


class Allocated(Exception):
    pass


def pairs_in(combinations):
    return {pair for flags in combinations for pair in itertools.combinations(enumerate(flags), 2)}


@pytest.mark.slow
def test_every_combination_is_accepted_or_refused_by_name_before_compiling_and_every_pair_runs(run, tmp_path):
    jspec.save_head(random_head(tiny_target(num_hidden_layers=1), taps=(1,)), tmp_path / "head")
    write_rows(tmp_path / "p.jsonl", [{"prompt_ids": [6, 7, 6]}])
    line, accepted = "bench ONE_LAYER --prompts p.jsonl --depth 2 --max-new-tokens 4 --temperature 1", []
    for index, flags in enumerate(itertools.product(*OPTIONS.values())):
        try:
            with mock.patch.object(Batch, "__init__", side_effect=Allocated):
                status, _, err = run(f"{line} --out tried/{index} {' '.join(flags)}")
        except Allocated:
            accepted.append(flags)
        else:
            assert status == 2 and any(name in err.split("Error:")[1] for name in ("width", "adaptive", "replay")), (
                flags
            )
    # A drafter runs 8 ways under match and 3 under the rest. With none there is no policy, and block takes any width.
    assert len(accepted) == 2 * (8 + 3) + 4 + 4
    by_text = {" ".join(filter(None, flags)): flags for flags in accepted}
    assert pairs_in(by_text[flags] for flags in EVERY_PAIR) == pairs_in(accepted)
    for index, flags in enumerate(EVERY_PAIR):
        assert run(f"{line} --out {index} {flags}")[0] == 0, flags
        assert read_rows(tmp_path / f"{index}/samples.jsonl")[0]["finish_reason"] in ("stop", "length")


@pytest.mark.slow
def test_the_demo_reuses_finished_stages(run, tmp_path, monkeypatch, stand_ins):
    line = f"demo --target {deep_checkpoint()} --tokens 300 --steps 3 --out demo"
    monkeypatch.setattr(shipped, "FOLDER", shipping("some/name"))
    status, out, err = run(line)
    assert status == 0 and "shipped" in out and (tmp_path / "demo/plots/comparison.png").exists()
    assert err.index("cup of tea") < err.index("1/4")
    assert "times as fast as plain decoding" in out and (tmp_path / "demo/tables/ceilings.md").exists()
    monkeypatch.setattr(Batch, "__init__", None)
    monkeypatch.setattr("jspec.workflows.options.cpu_tree", lambda: {"depth": 2, "nodes": 9})  # As a release might.
    assert run(line)[:2] == (0, out)


def test_text_survives_an_ascii_terminal(run, tmp_path):
    write_rows(
        tmp_path / "p.jsonl", [{"messages": [{"role": role, "content": "hi"} for role in ("user", "assistant")]}]
    )
    assert run("corpus TINY --prompts p.jsonl --keep-replies --out corpus")[0] == 0
    command, ascii_only = [sys.executable, "-m", "jspec", "inspect", "corpus"], {"PYTHONIOENCODING": "ascii"}
    assert rb"\u27e6" in subprocess.run(command, env=os.environ | ascii_only, capture_output=True).stdout


def test_a_second_load_needs_no_transformers():
    expected = jspec.load_target(checkpoint()).tokenizer.encode_chat("hi")
    script = "import sys, jspec; print(jspec.load_target(sys.argv[1]).tokenizer.encode_chat('hi'), *sys.modules)"
    out = subprocess.run([sys.executable, "-c", script, checkpoint()], capture_output=True, text=True).stdout
    assert out.startswith(str(expected)) and not {"transformers", "torch"} & set(out.split())


def test_help_needs_no_jax():
    script = "import sys, jspec.cli; jspec.cli.main([]); print('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("False\n")
