"""The whole of jspec in a few minutes: write a corpus, train a head, and measure it."""

import math
from dataclasses import replace
from pathlib import Path

from jspec.common.console import say
from jspec.common.options import changed
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.devices.kernels import platform_line, resolve_kernel
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.evaluate import RUN_FILE, beside_plain
from jspec.evaluation.results import INDEX_FILE, Results
from jspec.heads.shipped import head_for
from jspec.hidden_states.store import delete_features
from jspec.identity import for_settings
from jspec.models.loading import load_target
from jspec.models.model import Model
from jspec.report import write_report
from jspec.storage.files import locked, read_json, write_json
from jspec.storage.identity import claim
from jspec.storage.migrations.results import FORMAT
from jspec.training.config import TrainConfig
from jspec.training.train import train
from jspec.workflows.bench import bench, with_stored_defaults
from jspec.workflows.demo_prompts import training_prompts
from jspec.workflows.options import Run

_QUESTION = "How do I make a cup of tea?"
_REPLY_TOKENS = 96
_NAMES = {"tree": "new head, tree of 16 nodes", "plain": "plain decoding", "shipped": "shipped head and n-grams"}


def demo(out: Path, target_name: str, tokens: int, steps: int) -> dict[str, Results]:
    with locked(out):
        settings = {"target": target_name, "tokens": tokens, "steps": steps}
        target = load_target(target_name)
        claim(out / INDEX_FILE, FORMAT, settings)
        say(platform_line(target, resolve_kernel("auto", target)))
        plain = changed(Run(), target=target_name, drafter="none", limit=8, max_new_tokens=48, baseline=False)
        shipped = _as_generate_runs(changed(plain, drafter="eagle+ngram"), out / "shipped" / RUN_FILE)
        if head_for(target) and not (out / "shipped").exists():
            _show_rounds(shipped, target)
        _train_a_head(target, out, tokens, steps)

        def measure(run: Run, folder: str) -> Results:
            run = with_stored_defaults(run, out / folder / RUN_FILE)
            return bench(run, out / folder, run.method.build_decoder(target))

        say("3/4  The new head drafts replies to prompts that it has not seen, by replay.")
        # For so few prompts, a batch would take longer to compile than it saves.
        replayed = changed(plain, replay=True, recordings=str(out / "recording"), batch_size=1)
        new = changed(replayed, drafter="eagle", draft=str(out / "head"), nodes=16, trace=3, diagnose="all")
        results = {"tree": measure(new, "tree")}
        if head_for(target):
            say("4/4  The head that ships with jspec is timed against plain decoding.")
            results["plain"] = measure(plain, "plain")
            # With a baseline of its own, a benchmark would also compile and time each stage of a round.
            results["shipped"] = beside_plain(measure(shipped, "shipped"), results["plain"])
            results["shipped"].save(out / "shipped")

        cells = [{"name": _NAMES[one], "settings": {"name": _NAMES[one]}, "folder": one} for one in results]
        write_json(out / INDEX_FILE, FORMAT.header(settings=settings, cells=cells))
        write_report(out)
    return {_NAMES[folder]: result for folder, result in results.items()}


def _as_generate_runs(run: Run, header: Path) -> Run:
    """A run that is stored already keeps its tree, which another release or processor may have chosen."""
    run = replace(run, method=run.method.fastest_here())
    stored = read_json(header, FORMAT)["settings"]["tree"] if header.exists() else {}
    return changed(run, **{size: stored[size] for size in ("depth", "width", "nodes") if size in stored})


def _train_a_head(target: Model, out: Path, tokens: int, steps: int) -> None:
    say("1/4  The target writes its own training text. All replies grow at once, and end together.")
    # One batch of replies that end together keeps the processor busiest. Past these prompts, the target asks its own.
    wanted = math.ceil(tokens / _REPLY_TOKENS)
    prompts = training_prompts(wanted)
    writing = CorpusConfig(max_new_tokens=_REPLY_TOKENS, max_length=192, own_prompts=1 - len(prompts) / wanted)
    corpus = build_corpus(
        target, tokens if writing.own_prompts else None, prompts, writing, out=out / "corpus",
        batch_size=len(prompts), prefill_chunk=24, feature_folder=out / "features",
    )  # fmt: skip

    say("2/4  A new EAGLE-3 head learns to predict it.")
    # In so short a run Muon is no better than AdamW, and slower. The sizes are small, to save time.
    config = TrainConfig(
        recipe="small", optimizer="adamw", learning_rate=1e-3, loss="sharpened", steps=steps, batch_tokens=576,
        row_length=288, unroll=2, sampled_vocab=1024, feature_folder=str(out / "features"),
    )  # fmt: skip
    train(target, corpus, config, out=out / "head")
    delete_features(out / "features")


def _show_rounds(run: Run, target: Model) -> None:
    say("First, the head that ships with jspec drafts a reply. A bar stands between passes of the target.")
    settings = run.settings
    # With the benchmark's max_length, what compiles here serves there too.
    max_length = check_prompts(target, run.load_prompts(), settings, None)
    engine = Engine(for_settings(run.method.build_decoder(target), settings), EngineConfig(max_length=max_length))
    sample = engine.generate([_QUESTION], settings)[0]
    say(f"\n  {_QUESTION}\n  {'|'.join(sample.pieces())}\n")
    say(f"That was {len(sample.token_ids)} tokens in {1 + len(sample.rounds)} passes.")
