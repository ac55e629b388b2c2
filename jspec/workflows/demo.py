"""The whole of jspec in a few minutes: write a corpus, train a head, and measure it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import jax

from jspec.common.console import say
from jspec.common.option_groups import changed
from jspec.devices.kernels import platform_line, resolve_kernel
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.report import write_report
from jspec.evaluation.results import FORMAT_VERSION, INDEX_FILE, Results
from jspec.heads.shipped import head_for
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.loading import load_target
from jspec.models.model import Model
from jspec.storage.files import locked, write_json
from jspec.storage.identity import claim
from jspec.training.config import TrainConfig
from jspec.training.train import train
from jspec.training.writing.build import build_corpus
from jspec.training.writing.config import CorpusConfig
from jspec.workflows.bench import BenchOptions, bench

_QUESTION = "How do I make a cup of tea?"
_NAMES = {
    "plain": "plain decoding",
    "chain": "new head, chain of 4 nodes",
    "tree": "new head, tree of 16 nodes",
    "shipped": "shipped head, tree of 16 nodes",
}


@dataclass(frozen=True)
class DemoOptions:
    """Show the shipped head, write a corpus, train a new head, and compare them with plain decoding."""

    out: Path = Path("runs/demo")
    """Finished stages in this folder are reused."""
    target: str = DEFAULT_TARGET
    tokens: int = 14_000
    """Supervised tokens in the corpus."""
    steps: int = 160
    """Training steps."""


def demo(options: DemoOptions) -> dict[str, Results]:
    out = options.out
    with locked(out):
        settings = {"target": options.target, "tokens": options.tokens, "steps": options.steps}
        target = load_target(options.target)
        claim(out / INDEX_FILE, FORMAT_VERSION, settings)
        say(platform_line(target, resolve_kernel("auto", target)))

        plain = changed(BenchOptions(), target=options.target, drafter="none", limit=8, max_new_tokens=48)
        eagle = changed(plain, drafter="eagle", draft=str(out / "head"), trace=3)
        methods = {"plain": plain, "chain": changed(eagle, depth=3, width=1), "tree": changed(eagle, nodes=16)}
        if head_for(target):
            methods["shipped"] = changed(methods["tree"], draft=None)
            if not (out / "shipped").exists():
                _show_rounds(methods["shipped"], target)

        say("1/3  The target writes its own training text.")
        features = str(out / "head-features") if jax.default_backend() == "cpu" else None
        writing = CorpusConfig(max_new_tokens=160, max_length=256)
        corpus = build_corpus(target, options.tokens, config=writing, out=out / "corpus", feature_folder=features)

        say("2/3  A new EAGLE-3 head learns to predict it.")
        config = TrainConfig(steps=options.steps, batch_tokens=512, unroll=2, draft_vocab=2048, feature_folder=features)
        train(target, corpus, config, out=out / "head")
        shutil.rmtree(out / "head-features", ignore_errors=True)

        say("3/3  Each method answers prompts that no head has seen.")
        results: dict[str, Results] = {}
        for name, run in methods.items():
            results[name] = bench(run, out / name, run.method.build_decoder(target), results.get("plain"))

        cells = [{"name": _NAMES[folder], "settings": {}, "folder": folder} for folder in methods]
        write_json(out / INDEX_FILE, {"format_version": FORMAT_VERSION, "settings": settings, "cells": cells})
        write_report(out)
    return {_NAMES[folder]: result for folder, result in results.items()}


def _show_rounds(run: BenchOptions, target: Model) -> None:
    say("First, the head that ships with jspec drafts an answer. A bar stands between passes of the target.")
    settings = run.settings
    # With the benchmark's max_length, what compiles here serves there too.
    max_length = check_prompts(target, run.load_prompts(), settings, None)
    engine = Engine(run.method.build_decoder(target), EngineConfig(max_length=max_length))
    sample = engine.generate([_QUESTION], settings)[0]
    say(f"\n  {_QUESTION}\n  {'|'.join(sample.pieces())}\n")
    say(f"That was {len(sample.token_ids)} tokens in {1 + len(sample.rounds)} passes.")
