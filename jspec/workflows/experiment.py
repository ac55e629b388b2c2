"""Run an experiment file: a corpus, a grid of heads, and a grid of benchmarks."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jspec.build import DRAFTERS, drafter_names, find_drafter, plain
from jspec.common.console import say
from jspec.common.errors import JspecError, require
from jspec.common.options import changed
from jspec.core import plugins
from jspec.decode import Decoder
from jspec.devices.kernels import platform_line
from jspec.engine.engine import default_policy
from jspec.evaluation.evaluate import claim_run, evaluate, plain_config, plan_run
from jspec.evaluation.outside_replies import source_for_replay
from jspec.evaluation.recordings import import_checksums
from jspec.evaluation.results import INDEX_FILE, RUN_FILE, SUMMARY_FILE, Results, load_all
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files.drafting import HEAD_DRAFTERS
from jspec.hidden_states.store import delete_features
from jspec.models.outline import Outline
from jspec.storage.files import PathLike, is_read_only, locked, read_json, write_json
from jspec.storage.identity import ResultStore, by_content, claim, differences, digest
from jspec.storage.migrations.results import FORMAT
from jspec.training.config import TrainConfig
from jspec.training.first_head import head_to_start_from
from jspec.training.train import train
from jspec.workflows.bench import bench, with_stored_defaults, with_stored_head
from jspec.workflows.corpus_options import CorpusOptions
from jspec.workflows.grid import NAME, Experiment, Point, distinguish, read_experiment, record_of, within_limit
from jspec.workflows.options import MethodOptions, Run

# Each compiled program holds memory maps, and a long grid would use up the system's allowance.
CELLS_IN_MEMORY = 8


def run_experiment(file: PathLike, out: PathLike) -> dict[str, Results]:
    """Run the cells of an experiment that are new or have changed.

    Args:
        file: The experiment, in TOML.
        out: The folder for its corpus, heads and results.

    Returns:
        The results of all its cells, by name.
    """
    experiment, out = read_experiment(Path(file)), Path(out)
    planned = within_limit(_with_heads(experiment))
    shown = distinguish([_labels(cell, head or {}, Path(file).parent) for cell, head in planned])
    names = [_name(brief, shown) for brief in shown]
    corpus = record_of(experiment.corpus, CorpusOptions) if experiment.corpus else None
    runner, cells = _Runner(out, corpus), []
    for (cell, head), name in zip(planned, names, strict=True):
        try:  # A mistake in the last cell must not wait for the first to run.
            cells.append(runner.plan(cell, head))
        except JspecError as error:
            raise JspecError(f"In the cell '{name}': {error}") from None
    with locked(out):
        claim(out / INDEX_FILE, FORMAT, {})
        header = read_json(out / INDEX_FILE, FORMAT)
        require(not header["settings"], f"{out} holds the results of `jspec demo`. Use another folder.")
        before = {cell["name"]: out / cell["folder"] for cell in header.get("cells", [])}
        index = [{"name": name, "settings": brief} for name, brief in zip(names, shown, strict=True)]
        for number, place in enumerate(_running_order(cells), start=1):
            say(f"Cell {number} of {len(cells)}: {names[place]}")
            folder = runner.run(*cells[place], names[place], before.get(names[place]))
            index[place]["folder"] = folder.relative_to(out).as_posix()
            if number % CELLS_IN_MEMORY == 0:
                jax.clear_caches()
        if index != header.get("cells"):  # A finished experiment may lie on read-only storage.
            write_json(out / INDEX_FILE, header | {"cells": index})
        if runner.made_features and not is_read_only(out):
            delete_features(out / "features")  # Kept until now for the heads to share.
    return load_all(out)


def _running_order(cells: list[tuple[Run, TrainConfig | None]]) -> list[int]:
    """Target by target, with replayed heads first, since their recording also serves drafters that tap nothing."""
    targets = [run.model for run, _ in cells]
    runs_later = [not (run.replay and _may_tap(str(run.method.drafter))) for run, _ in cells]
    return sorted(range(len(cells)), key=lambda place: (targets.index(targets[place]), runs_later[place]))


def _may_tap(drafter: str) -> bool:
    return not {*drafter_names(drafter)} <= DRAFTERS.keys() - HEAD_DRAFTERS.keys()


def _labels(cell: Point, head: Point, folder: Path) -> Point:
    """What can name a cell: its values and its head's, with paths as the file in `folder` wrote them.

    A key of the head's that the cell also has, such as `seed`, gets a prefix.
    """
    values = cell | {f"head_{key}" if key in cell else key: value for key, value in head.items()}
    added = re.compile(rf"(^|(?<=\+)){re.escape(str(folder))}/" if folder != Path() else "")
    return {key: added.sub("", value) if isinstance(value, str) else value for key, value in values.items()}


def _name(brief: Point, cells: list[Point]) -> str:
    """A cell that is named adds only what sets it apart from the others of that name."""
    if NAME in brief:
        twins = [other for other in cells if other.get(NAME) == brief[NAME]]
        own = [f"{key} {value}" for key, value in brief.items() if any(one.get(key) != value for one in twins)]
        return ", ".join([brief[NAME], *own])
    return ", ".join([str(brief["drafter"]), *(f"{key} {value}" for key, value in brief.items() if key != "drafter")])


def _with_heads(experiment: Experiment) -> Iterator[tuple[Point, Point | None]]:
    """A cell whose drafter takes a head, and names none, runs once for each head that is trained."""
    used = False
    for cell in experiment.cells:
        takes_head = {"draft", "arch"} <= find_drafter(cell["drafter"]).options.keys()
        if takes_head and experiment.heads and "draft" not in cell:
            used = True
            heads = [{"arch": TrainConfig.arch} | head for head in experiment.heads]
            suited = [head for head in heads if _runs(cell["drafter"], head["arch"])]
            if not suited and "mtp" in drafter_names(cell["drafter"]):  # The target's own layer needs no training.
                yield cell, None
                continue
            require(suited, f"No head that [train] trains is one for the drafter {cell['drafter']!r}.")
            yield from ((cell, head) for head in suited)
        else:
            yield cell, None
    require(
        used or not experiment.corpus,
        "[corpus] and [train] need each other, and a drafter that takes the head, such as 'head'.",
    )


def _runs(drafter: str, arch: str) -> bool:
    """Whether a drafter takes heads of this architecture. A user's own goes with any."""
    kinds = {*drafter_names(drafter)} & HEAD_DRAFTERS.keys() - {"head"}
    return not kinds or arch not in ARCHITECTURES or any(arch.startswith(kind) for kind in kinds)


def _trial_decoder(method: MethodOptions, training: TrainConfig | None, target: Outline) -> Decoder:
    """A cell's decoder, in which a head that is yet to be trained has its first weights."""
    if training is None:
        return method.build_decoder(target)
    find_drafter(str(method.drafter)).values(method.drafter_options)  # Refuses a bad value.
    if training.init:
        head = head_to_start_from(training, target)
    else:
        build = plugins.find("architecture", training.arch, ARCHITECTURES)
        # Enough tokens for an architecture's own checks, such as wiring's, and few enough to be quick.
        tokens = min(training.draft_vocab or target.vocab_size, target.vocab_size, 2 * target.hidden_size)
        head = build(training.arch_options, target=target, vocabulary=np.arange(tokens), rngs=nnx.Rngs(0))
    return method.build_decoder(target, drafter=head.drafter(), drafter_options=None)


class _Runner:
    def __init__(self, out: Path, corpus: CorpusOptions | None):
        self._out, self._corpus = out, corpus
        self.made_features = False  # In a folder of its own choosing. One that the user names is theirs to keep.
        self._baselines: dict[str, Results] = {}
        self._is_replayable: dict[str, bool] = {}  # For each method that has been checked.
        # One target at a time, since two may not fit. Its layers are read when a cell first needs them.
        self._target = functools.lru_cache(maxsize=1)(lambda model: model.load_target(layers=False))

    def plan(self, cell: Point, head: Point | None) -> tuple[Run, TrainConfig | None]:
        """The records of a cell and of its head, checked. A cell replays if it can, unless it says otherwise."""
        run, training = record_of(cell, Run), record_of(head, TrainConfig) if head else None
        key = repr((run.model, run.method, training and (training.arch, training.init, training.arch_options)))
        if key not in self._is_replayable:
            decoder = _trial_decoder(run.method, training, self._target(run.model))
            self._is_replayable[key] = decoder.verifier.same_text
        needs_live = run.engine.adaptive or run.engine.speculate_up_to or run.settings.logprobs
        replay = cell.get("replay", self._is_replayable[key] and not needs_live and run.measures.repeats == 1)
        run.measures.check(run.load_prompts(), replay)
        return replace(run, replay=replay, recordings=run.recordings if replay else None), training

    def run(self, run: Run, head: TrainConfig | None, name: str, before: Path | None) -> Path:
        """`before` is the folder that a cell of this name had the last time."""
        target = self._target(run.model)
        if head is not None and self._corpus is not None:
            own_arch = {} if head.arch in ARCHITECTURES else {"arch": head.arch}
            draft = self._train(target, self._corpus, head)
            run = changed(run, draft=str(draft), drafter_options=run.method.drafter_options | own_arch)
        run = with_stored_defaults(run, self._out / INDEX_FILE)
        if run.replay:
            import_checksums(target, run.recordings)
        run, decoder = with_stored_head(run, run.method.build_decoder(target), before)
        prompts, settings, config = run.load_prompts(), run.settings, run.engine
        outside, decoder = source_for_replay(run.hidden_states, decoder, settings, run.replay)
        default_policy(decoder, config)
        beside_plain = run.baseline and not run.replay
        _, described = plan_run(
            decoder, prompts, settings, config, run.replay, run.trace, beside_plain, run.measures, outside, run.samples
        )
        identity = by_content(described)
        folder = ResultStore(self._out / "cells", label=name).choose(RUN_FILE, FORMAT, identity)
        if (folder / SUMMARY_FILE).exists() and claim_run(folder, described):
            say("Already finished.")
            return folder
        if before is not None and before != folder and (before / RUN_FILE).exists():
            changes = differences(read_json(before / RUN_FILE, FORMAT)["settings"], identity)
            say(f"Running it again: {'; '.join(changes)}.")
        say(platform_line(target, decoder.kernel))
        live = beside_plain and run.method.drafter != "none"
        results = bench(run, folder, decoder, self._baseline(decoder, prompts, run) if live else None)
        if run.method.drafter == "none" and not run.replay:
            self._baselines[digest(plan_run(decoder, prompts, settings, config, samples=run.samples)[1])] = results
        return folder

    def _baseline(self, decoder: Decoder, prompts: Any, run: Run) -> Results:
        """Plain decoding, timed once in this process for all the cells that share it."""
        asked = plain(decoder), prompts, run.settings, plain_config(run.engine)
        key = digest(plan_run(*asked, samples=run.samples)[1])
        if key not in self._baselines:
            self._baselines[key] = evaluate(*asked, samples=run.samples)
        return self._baselines[key]

    def _train(self, target: Outline, writing: CorpusOptions, config: TrainConfig) -> Path:
        corpus = writing.build(target, ResultStore(self._out / "corpora"))
        corpus = corpus.first(writing.tokens) if writing.tokens else corpus  # An earlier run may have made it larger.
        named = config.feature_folder or writing.feature_folder
        self.made_features |= not named
        features = None if config.features == "compute" else named or str(self._out / "features")
        heads = ResultStore(self._out / "heads")
        train(target, corpus, replace(config, feature_folder=features), out=heads)
        return Path(heads)
