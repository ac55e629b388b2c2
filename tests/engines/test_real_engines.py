"""Real engines reproduce jspec's tokens and rounds, from nothing but the scripts of an export."""

import os
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import requests

import jspec
from jspec.cli import main
from tests.engines.running import Crashed, convert, environment, is_installed, serving
from tests.support.blocks import SCALED, random_block_head
from tests.support.decoding import outputs_and_rounds
from tests.support.models import LETTERS, SPECIAL, TEMPLATE, random_head, random_prompts, write_model

pytestmark = pytest.mark.slow
by_hand = pytest.mark.skipif("JSPEC_ALL_ENGINES" not in os.environ, reason="`make test-engines` runs it")
# With a prefix from its cache, llama.cpp drafts a little differently. bench --endpoint turns that off too.
LLAMA_FIELDS = {"verbose": True, "return_tokens": True, "cache_prompt": False}
AWKWARD = """it's a "$HOME" `x`"""
TAPS = (1, 3, 7)  # OpenVINO's own are 3, 6 and 8, and llama.cpp's are 2, 5 and 7.
PROMPTS, NEW_TOKENS = random_prompts(20), 32
CHAIN, TREE = {"depth": 3, "width": 1, "nodes": 4}, {"depth": 3, "width": 4, "nodes": 12}
WHOLE_BLOCK = {"depth": 4, "width": 1, "nodes": 5}
BLOCK = {"taps": (2, 5), "vocabulary": False, "mask_token": 5}


def write_tokenizer(folder):
    """Of Llama 2's kind. llama.cpp's converter knows any other kind only by the hashes of published tokenizers."""
    import tokenizers
    import transformers

    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *LETTERS])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    core.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.Fuse()])
    core.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target") / AWKWARD
    write_model(folder, num_hidden_layers=10)  # OpenVINO has taps of its own only from 10 layers on.
    write_tokenizer(folder)
    return jspec.load_target(folder, dtype="float32")


def exported(head, engine, tree, folder):
    if not is_installed(engine):
        pytest.skip(f"{engine} is not installed: `python -m tests.engines.install {engine}`")
    jspec.save_head(head, folder / "head")
    flags = [word for name, value in tree.items() for word in (f"--{name}", str(value))]
    assert main(["export", str(folder / "head"), "--for", engine, "--out", str(folder / AWKWARD), *flags]) == 0
    convert(folder / AWKWARD)
    return folder / AWKWARD


def served(export, engine):
    """Each prompt's new tokens, and its number of rounds."""

    def ask(port, prompt):
        request = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
        request |= LLAMA_FIELDS if engine == "llama.cpp" else {}
        reply = requests.post(f"http://127.0.0.1:{port}/v1/completions", json=request, timeout=300).json()
        assert "error" not in reply, reply
        if engine == "llama.cpp":
            tokens = reply["__verbose"]["tokens"]
            return tokens, len(tokens) - 1 - reply["timings"].get("draft_n_accepted", 0)
        return reply["choices"][0]["token_ids"], reply["metrics"]["speculative_decoding"]["num_spec_steps"]

    def ask_all():
        with serving(export) as port, ThreadPoolExecutor(len(PROMPTS)) as pool:  # All at once, as bench sends them.
            return list(pool.map(partial(ask, port), PROMPTS))

    try:
        return ask_all()
    except Crashed as crash:
        if engine != "openvino":
            raise
        # On rare runs it dies in native code (docs/deploy.md). A crash that the export causes would come again.
        warnings.warn(f"OpenVINO crashed, and is started once more: {crash}", stacklevel=1)
        return ask_all()


def in_jspec(head, target, tree):
    decoder = jspec.build_decoder(target, head.drafter(), coupled=False, **tree)
    outputs, rounds = outputs_and_rounds(decoder, PROMPTS, jspec.Settings(max_new_tokens=NEW_TOKENS, end_tokens=(1,)))
    assert sum(np.sum(np.array(lengths) > 1) for lengths in rounds) >= 5  # Or agreeing would show nothing.
    return [(list(tokens), len(lengths)) for tokens, lengths in zip(outputs, rounds, strict=True)]


def test_openvino_is_given_the_taps_that_its_converter_drops(target, tmp_path):
    head = random_head(target, taps=TAPS)
    export, expected = exported(head, "openvino", TREE, tmp_path), in_jspec(head, target, TREE)
    assert served(export, "openvino") == expected
    model = export / "head/openvino_model.xml"
    model.write_text(model.read_text().replace("hidden_layers_list", "unread"))
    assert served(export, "openvino") != expected


@by_hand
@pytest.mark.parametrize(
    ("engine", "options", "tree"),
    [
        ("openvino", {"taps": TAPS, "vocabulary": False}, CHAIN),
        ("openvino", {"arch": "dflash", **BLOCK}, CHAIN),
        ("llama.cpp", {"taps": (0, 3, 7), "norm_before_residual": True, "norm_before_fc": True}, CHAIN),
        ("llama.cpp", {"arch": "dflash", "causal": True, **BLOCK}, CHAIN),
        ("llama.cpp", {"arch": "dflash2", "windows": (6, 0), **SCALED, **BLOCK}, CHAIN),
        ("llama.cpp", {"arch": "dspark", **BLOCK}, WHOLE_BLOCK),
        ("llama.cpp", {"arch": "dspark", **BLOCK, "vocabulary": True, "shifted": False}, CHAIN),
    ],
    ids=[
        "openvino-chain",
        "openvino-dflash",
        "llama-norms",
        "llama-dflash",
        "llama-dflash2",
        "llama-dspark",
        "llama-dspark-reduced",
    ],
)
def test_an_engine_has_jspecs_tokens_and_rounds(target, engine, options, tree, tmp_path):
    head = (random_block_head if "arch" in options else random_head)(target, **options)
    assert served(exported(head, engine, tree, tmp_path), engine) == in_jspec(head, target, tree)


@by_hand
@pytest.mark.parametrize("engine", ["openvino", "llama.cpp"])
def test_the_last_script_measures_the_server_beside_jspec(target, engine, tmp_path):
    export = exported(random_head(target, taps=TAPS), engine, CHAIN, tmp_path)
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "abc def"}\n{"prompt": "fed cba"}\n')
    with serving(export) as port:
        command = ["sh", export / "measure.sh", "--prompts", prompts, "--max-new-tokens", "24"]
        subprocess.run(command, env=environment(PORT=str(port)), check=True)
    ours, theirs = (jspec.Results.load(export / "results" / side) for side in ("local", "served"))
    assert theirs.partings(ours) == [] and theirs.acceptance_length == ours.acceptance_length > 1
    assert (export / "results/report/tables/servers.csv").exists()
