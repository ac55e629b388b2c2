"""The whole of jspec in a few minutes: write a corpus, train a head, and measure it."""

from dataclasses import dataclass, replace
from pathlib import Path

from jspec.console import say
from jspec.engine.methods import platform_line, resolve_kernel
from jspec.evaluation.report import write_report
from jspec.evaluation.results import FORMAT_VERSION, INDEX_FILE, Results
from jspec.files import claim, locked, write_json
from jspec.models.loading import DEFAULT_TARGET, load_target
from jspec.training.config import TrainConfig
from jspec.training.corpus import CorpusConfig, build_corpus
from jspec.training.train import train
from jspec.workflows.bench import BenchOptions, bench


@dataclass(frozen=True)
class DemoOptions:
    """Write a corpus, train a head, and compare plain decoding, a chain and a tree."""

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

        say("1/3  The target writes its own training text.")
        corpus = build_corpus(
            target, options.tokens, config=CorpusConfig(max_new_tokens=160, max_length=256), out=out / "corpus"
        )

        say("2/3  An EAGLE-3 head learns to predict it.")
        train(
            target,
            corpus,
            TrainConfig(steps=options.steps, batch_tokens=512, unroll=2, draft_vocab=2048),
            out=out / "head",
        )

        say("3/3  Plain decoding, a chain and a tree answer prompts that the head has not seen.")
        plain = BenchOptions(target=options.target, limit=8, max_new_tokens=48)
        eagle = replace(plain, drafter="eagle", draft=str(out / "head"), trace=3)
        methods = {"plain": plain, "chain": replace(eagle, depth=3, width=1), "tree": replace(eagle, nodes=16)}
        results: dict[str, Results] = {}
        for name, method in methods.items():
            results[name] = bench(method, out / name, method.build_decoder(target), results.get("plain"))

        names = {"plain": "plain decoding", "chain": "chain of 4 nodes", "tree": "tree of 16 nodes"}
        cells = [{"name": name, "settings": {}, "folder": folder} for folder, name in names.items()]
        write_json(out / INDEX_FILE, {"format_version": FORMAT_VERSION, "settings": settings, "cells": cells})
        write_report(out)
    return {names[folder]: result for folder, result in results.items()}
