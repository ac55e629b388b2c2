"""Train a head: settle what the run is, claim its folder, run the loop, and save."""

import contextlib
import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jspec.build import build_decoder
from jspec.common.console import say, warn
from jspec.common.errors import out_of_memory, require
from jspec.common.pytrees import Notes
from jspec.common.sharding import DATA, on_any_host, to_host
from jspec.core import plugins
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.data.corpus import Corpus
from jspec.data.prompt import Prompt
from jspec.data.prompts import load_prompts
from jspec.data.sample import CorpusSample
from jspec.evaluation.evaluate import describe_prompts
from jspec.heads.files import load_head, write_head
from jspec.heads.head import Head
from jspec.models.checkpoint import read_weights
from jspec.models.fused_mlp import separate_mlps
from jspec.models.model import Model
from jspec.models.weights import cast, weights_digest
from jspec.storage.files import PathLike
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import Fields, algorithms, digest, later_facts, later_option
from jspec.training.config import RunConfig, TrainConfig
from jspec.training.data import packed, split
from jspec.training.features import OWN_FOLDER, delete_features
from jspec.training.first_head import borrow_from, copy_to_train, head_to_start_from, new_head
from jspec.training.hosts import is_first_host
from jspec.training.log import check_loggers
from jspec.training.loop import Run
from jspec.training.losses import LOSSES, Loss
from jspec.training.objectives import Objective
from jspec.training.packing import Packing
from jspec.training.recipes import Defaults, best_defaults
from jspec.training.run_folder import deciding_options, run_folder, stored_defaults
from jspec.training.step import trainable


@out_of_memory("training", "Raise accumulate, or lower batch_tokens, row_length, unroll or draft_vocab.")
def train(
    target: Model,
    corpus: Corpus,
    config: TrainConfig | None = None,
    *,
    out: PathLike | None = None,
    init: Head | None = None,
    loss: Loss | None = None,
    profile: PathLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    on_metrics: Callable[[dict[str, Any]], None] | None = None,
) -> Head:
    """Train a head for a frozen target.

    Args:
        target: The model that the head will draft for.
        corpus: From `build_corpus`, `Corpus.load` or `Corpus.of`.
        config: The architecture, the steps and the rest. What it leaves unset follows the target and the corpus.
        out: A folder for the head, its metrics and checkpoints. The same call then resumes, and one with more steps
            extends the run.
        init: A head to start from, in place of a new one.
        loss: A function of two `Prediction`s, in place of the one that `config` names.
        profile: A folder for a trace of one step, for JAX's profiler.
        optimizer: Any optax optimiser, in place of the one that `config` describes.
        on_metrics: Called with each row of metrics.jsonl as it is written.

    Returns:
        The last head, in the target's dtype. `head.drafter()` runs it. With validation, the best is in `out`/best.
    """
    given = config or TrainConfig()
    require(init is None or given.init is None, "Give init as a head or in the config, not both.")
    require(init is None or given.recipe in (None, "plain"), f"The recipe {given.recipe} takes no init.")
    require(out is not None or not given.tensorboard, "tensorboard needs out, to have somewhere to write.")
    require(out is not None or jax.process_count() == 1, "Training on several hosts needs out, a folder they share.")
    check_loggers(given)
    target = read_weights(target)
    target.check_provenance(corpus.target, "The corpus")
    init = init if given.init is None else head_to_start_from(given, target)
    table, has_init = corpus.samples, init is not None
    samples, held_out = split(table, 0 if given.validation_prompts else given.validation_samples, target)
    trained_on, corpus_digest = Corpus(samples), table.digest()
    # Asked on every host alike, since choosing a kernel makes them wait for each other.
    best = best_defaults(given, target, samples, has_init)
    defaults = stored_defaults(out, given, corpus_digest, has_init) or best
    config = defaults.fill(given)

    head = separate_mlps(new_head(target, trained_on, config) if init is None else copy_to_train(init, target, config))
    warm_start = bool(head.notes.get("trained"))
    # A new head's first weights follow from the seed, and their last bits from the processor.
    inputs = {"corpus": corpus_digest} | ({"first_weights": weights_digest(head)} if warm_start else {})
    if has_init:
        borrow_from(target, head, defaults.follows_target)
    _warn_of_idle_options(given, config, head, target, optimizer is not None)
    if head.predicted_tokens is not None:
        config = dataclasses.replace(config, unroll=head.predicted_tokens)
    packing = packed(samples, config, target, head, defaults.longest_row)
    per_step = _rows_per_step(config, packing.length, target)
    settled = defaults.settle(config, len(packing) / per_step, warm_start)
    if config.validation_samples or config.validation_prompts:
        build_decoder(target, head.drafter(), **settled.validation_tree())  # Refuses a tree that it cannot draft.
    objective = _objective(settled, head, target, packing, loss, optimizer)
    prompts = config.validation_prompts and load_prompts(
        config.validation_prompts, subset=config.validation_samples or None
    )
    settings = deciding_options(config, has_init) | inputs | _identity(target, head, objective.loss)
    settings = settings | later_option("own_optimizer", optimizer and _program_of(optimizer, head), None)
    settings = settings | later_option("validation_set", prompts and describe_prompts(prompts), None)
    settings = settings | later_option("samples_left_out", len(samples) - len(packing.table), 0)

    with contextlib.ExitStack() as stack:
        place_for_run = stack.enter_context(tempfile.TemporaryDirectory(prefix="jspec-")) if out is None else out
        stored = stack.enter_context(run_folder(place_for_run, settings, given, defaults, len(packing) / per_step))
        folder = stored.path
        if stored.is_finished:
            say(f"{folder} is already trained." + (" There is no step to profile." if profile else ""))
            return load_head(folder, target, arch=head.notes.get("arch"))
        _say_what_was_chosen(given, defaults, settled, head, optimizer is not None)
        if prompts:
            held_out = _answers_to(prompts, target, trained_on, packing.length, config, folder)
        elif warm_start and not held_out and settled.steps:
            say("Nothing will measure whether this head gets better. For that, set validation_samples.")

        @functools.cache
        def notes() -> Notes:
            seen = trained_on.prompt_digests() | set(head.notes.get("training_prompts", "").split())
            training = settings | {"steps": settled.steps, "learning_rate": settled.learning_rate}
            training |= {"extended_from": stored.extended_from} if stored.extended_from else {}
            return Notes(
                head.notes, target=target.identity(), training=training, training_prompts=" ".join(sorted(seen))
            )

        head.notes.pop("validation", None)  # That of the head it starts from.
        run = Run(
            target, settled, objective, packing, per_step, held_out, notes, folder, out is not None, profile, on_metrics
        )
        trained = run.fit(head)
        trained.notes = nnx.static(Notes(notes(), trained=True))
        if out is not None:
            whole = to_host(trained)
            if is_first_host():
                if config.feature_folder is None:  # First, since the head may need the room.
                    delete_features(folder / OWN_FOLDER)
                write_head(whole, folder)
                stored.mark_finished()
            on_any_host(0)
    return cast(trained, target.dtype)


def _warn_of_idle_options(
    given: TrainConfig, config: RunConfig, head: Head, target: Model, own_optimizer: bool
) -> None:
    warm_start = bool(head.notes.get("trained"))
    judged = given if own_optimizer else dataclasses.replace(given, optimizer=config.optimizer)
    judged.warn_of_idle_options(len(head.token_ids()), warm_start, own_optimizer)
    if head.predicted_tokens is not None and given.unroll not in (None, head.predicted_tokens):
        warn(f"unroll has no effect, since this head always predicts {head.predicted_tokens} tokens.")
    idle = "unroll_decay" if head.trains_on == "blocks" else "anchors"
    if getattr(given, idle) != getattr(TrainConfig, idle):
        warn(f"{idle} has no effect with this architecture.")
    if not warm_start and head.vocabulary is None and (given.draft_vocab or target.vocab_size) < target.vocab_size:
        warn("draft_vocab has no effect, since this head drafts every token. To train faster, set sampled_vocab.")


def _say_what_was_chosen(
    given: TrainConfig, defaults: Defaults, settled: RunConfig, head: Head, own_optimizer: bool
) -> None:
    names = ["unroll", "sampled_vocab", *([] if own_optimizer else ["optimizer", "learning_rate"])]
    chosen = {name: getattr(settled, name) for name in names if getattr(given, name) is None}
    chosen |= {"draft_vocab": None if given.draft_vocab else len(head.token_ids())}
    chosen |= {f"arch.{name}": value for name, value in defaults.arch_options.items() if name not in given.arch_options}
    if listed := ", ".join(f"{name} {value}" for name, value in chosen.items() if value is not None):
        say(f"With the recipe {defaults.recipe}, the defaults are: {listed}.")


def _rows_per_step(config: RunConfig, length: int, target: Model) -> int:
    per_pass = max(1, round(config.batch_tokens / length / config.accumulate))
    devices = 1 if target.mesh is None else target.mesh.shape[DATA]
    require(
        per_pass % devices == 0,
        f"{per_pass} rows a pass do not divide over data_parallel {devices}. "
        f"Make batch_tokens a multiple of {config.accumulate * devices * length}.",
    )
    return config.accumulate * per_pass


def _objective(
    config: RunConfig, head: Head, target: Model, packing: Packing, loss: Loss | None,
    optimizer: optax.GradientTransformation | None,
) -> Objective:  # fmt: skip
    require(
        optimizer is None or hasattr(optimizer, "update"),
        "optimizer must be an optax optimiser, such as optax.adam(1e-4).",
    )
    chosen = loss or config.loss or vars(head).get("default_loss") or type(head).default_loss
    return Objective(
        optimizer or config.build_optimizer(),
        plugins.find("loss", chosen, LOSSES).build if isinstance(chosen, str) else chosen,
        config.unroll,
        config.unroll_decay,
        head.default_input_noise if config.input_noise is None else config.input_noise,
        config.accumulate,
        jax.default_backend() != "cpu" if config.remat is None else config.remat,
        packing.most_anchors,
        config.kernel_for(target),
        config.anchors,
    )


def _answers_to(
    prompts: list[Prompt], target: Model, trained_on: Corpus, length: int, config: TrainConfig, folder: Path
) -> list[CorpusSample]:
    """The target's greedy answers, kept beside the run."""
    require(jax.process_count() == 1, "On several hosts, use validation_samples and no validation_prompts.")
    say("The target answers the validation prompts.")
    answers = build_corpus(
        target, None, prompts, CorpusConfig(max_length=length), out=folder / "validation", kernel=config.kernel
    )
    if shared := len({sample.prompt for sample in answers} & trained_on.prompt_digests()):
        warn(f"The corpus holds {shared} of the validation prompts. That flatters acceptance.")
    return list(answers)


def _program_of(optimizer: optax.GradientTransformation, head: Head) -> str:
    """An optimiser is a pair of closures, so it is known by what they compute."""
    traced = jax.make_jaxpr(lambda params: optimizer.update(params, optimizer.init(params), params))(trainable(head))
    return digest([re.sub(r"0x[0-9a-f]+", "", str(traced)), [np.asarray(value).tolist() for value in traced.consts]])


def _identity(target: Model, head: Head, loss: Loss) -> Fields:
    """The models and the code that a run depends on."""
    first = {
        "target_weights": weights_digest(target),
        "dtype": target.dtype.name,
        "source": [plugins.source_digest(type(head)), plugins.source_digest(loss)],
    }
    code = fingerprint(type(head))
    later = later_facts(
        warm_start=bool(head.notes.get("trained")),
        target_config=target.architecture(),
        head=Head.describe(head),
        head_code=code["code"],
        loss_code=fingerprint(loss),
    )
    return Fields(first) | later | code.without("state", "code") | algorithms("features", "training")
