"""Train a head: settle what the run is, claim its folder, run the loop, and save."""

import contextlib
import dataclasses
import functools
import re
import shutil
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
from jspec.data.corpus import Corpus
from jspec.data.prompt import Prompt
from jspec.data.prompts import load_prompts
from jspec.data.sample import CorpusSample
from jspec.data.sample_table import LazySamples, SampleTable
from jspec.evaluation.evaluate import describe_prompts
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files import load_head, save_head
from jspec.heads.head import Head
from jspec.heads.shipped import head_for
from jspec.models.checkpoint import read_weights
from jspec.models.fused_mlp import separate_mlps
from jspec.models.model import Model
from jspec.models.weights import cast, weights_digest
from jspec.storage.files import PathLike
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import Fields, algorithms, digest, folder_of, later_facts, later_option, options_of
from jspec.storage.migrations.training import FORMAT
from jspec.training.config import TrainConfig
from jspec.training.data import packed, split
from jspec.training.hosts import claimed, is_first_host
from jspec.training.log import check_loggers
from jspec.training.loop import Run
from jspec.training.losses import LOSSES, Loss
from jspec.training.objectives import Objective
from jspec.training.packing import Packing
from jspec.training.recipes import with_recipe
from jspec.training.step import trainable, with_params
from jspec.training.writing.build import build_corpus
from jspec.training.writing.config import CorpusConfig

RUN_FILE = "training.json"
_FREE_TO_CHANGE = ("checkpoint_every", "validate_every", "tensorboard", "wandb", "feature_folder")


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
        config: The architecture, the steps and the rest.
        out: A folder for the head, its metrics and checkpoints. The same call then resumes.
        init: A head to start from, in place of a new one.
        loss: A function of two `Prediction`s, in place of the one that `config` names.
        profile: A folder for a trace of one step, for JAX's profiler.
        optimizer: Any optax optimiser, in place of the one that `config` describes.
        on_metrics: Called with each row of metrics.jsonl as it is written.

    Returns:
        The last head, in the target's dtype. `head.drafter()` runs it. With validation, the best is in `out`/best.
    """
    config, target = config or TrainConfig(), read_weights(target)
    require(init is None or config.recipe is None, "A recipe is for a new eagle3 head, so it takes no init.")
    config = with_recipe(config, target)
    require(out is not None or not config.tensorboard, "tensorboard needs out, to have somewhere to write.")
    require(out is not None or jax.process_count() == 1, "Training on several hosts needs out, a folder they share.")
    check_loggers(config)
    target.check_provenance(corpus.target, "The corpus")
    table = SampleTable.of(corpus.samples)
    samples, held_out = split(table, 0 if config.validation_prompts else config.validation_samples, target)
    trained_on = Corpus(LazySamples(samples))
    head = separate_mlps(_first_head(target, trained_on, config, init))
    warm_start = bool(head.notes.get("trained"))
    config.warn_of_idle_options(len(head.token_ids()), warm_start, optimizer is not None)
    if head.predicted_tokens is not None:
        if config.unroll not in (head.predicted_tokens, TrainConfig.unroll):
            warn(f"unroll has no effect, since this head always predicts {head.predicted_tokens} tokens.")
        config = dataclasses.replace(config, unroll=head.predicted_tokens)
    idle = "unroll_decay" if head.trains_on == "blocks" else "anchors"
    if getattr(config, idle) != getattr(TrainConfig, idle):
        warn(f"{idle} has no effect with this architecture.")
    if config.validation_samples or config.validation_prompts:
        build_decoder(target, head.drafter(), **config.validation_tree())  # Refuses a tree that this head cannot draft.
    packing = packed(samples, config, target, head)
    per_step = _rows_per_step(config, packing.length, target)
    settled = config.settled(len(packing) / per_step, warm_start)
    objective = _objective(settled, head, target, packing, loss, optimizer)
    prompts = config.validation_prompts and load_prompts(
        config.validation_prompts, subset=config.validation_samples or None
    )
    settings = _identity(target, table.digest(), config, head, objective.loss)
    settings = settings | later_option("own_optimizer", optimizer and _program_of(optimizer, head), None)
    settings = settings | later_option("validation_set", prompts and describe_prompts(prompts), None)
    settings = settings | later_option("samples_left_out", len(samples) - len(packing.table), 0)
    if warm_start:  # The first release's default rate was that for a new head.
        settings = settings | later_option(
            "warm_start_rate", settled.learning_rate, config.settled(1, False).learning_rate
        )

    with contextlib.ExitStack() as stack:
        place_for_run = stack.enter_context(tempfile.TemporaryDirectory(prefix="jspec-")) if out is None else out
        folder = folder_of(place_for_run, RUN_FILE, FORMAT, settings)
        stack.enter_context(claimed(folder / RUN_FILE, FORMAT, settings))
        if (folder / "config.json").exists():
            say(f"{folder} is already trained." + (" There is no step to profile." if profile else ""))
            return load_head(folder, target, arch=head.notes.get("arch"))
        if prompts:
            held_out = _answers_to(prompts, target, trained_on, packing.length, config, folder)
        elif warm_start and not held_out and settled.steps:
            say("Nothing will measure whether this head gets better. For that, set validation_samples.")

        @functools.cache
        def notes() -> Notes:
            seen = trained_on.prompt_digests() | set(head.notes.get("training_prompts", "").split())
            return Notes(
                head.notes, target=target.identity(), training=settings, training_prompts=" ".join(sorted(seen))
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
                save_head(whole, folder)
                shutil.rmtree(folder / "features", ignore_errors=True)
            on_any_host(0)
    return cast(trained, target.dtype)


def _rows_per_step(config: TrainConfig, length: int, target: Model) -> int:
    per_pass = max(1, round(config.batch_tokens / length / config.accumulate))
    devices = 1 if target.mesh is None else target.mesh.shape[DATA]
    require(
        per_pass % devices == 0,
        f"{per_pass} rows a pass do not divide over data_parallel {devices}. "
        f"Make batch_tokens a multiple of {config.accumulate * devices * length}.",
    )
    return config.accumulate * per_pass


def _objective(
    config: TrainConfig, head: Head, target: Model, packing: Packing, loss: Loss | None,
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


def _identity(target: Model, corpus_digest: str, config: TrainConfig, head: Head, loss: Loss) -> Fields:
    inputs: dict[str, Any] = {
        "corpus": corpus_digest,
        "target_weights": weights_digest(target),
        "dtype": target.dtype.name,
        "source": [plugins.source_digest(type(head)), plugins.source_digest(loss)],
    }
    warm_start = bool(head.notes.get("trained"))
    if warm_start:  # A new head's first weights follow from the seed, and their last bits from the processor.
        inputs["first_weights"] = weights_digest(head)
    else:
        inputs["arch_options"] = options_of(_architecture(config).config(config.arch_options))
    later = later_facts(
        warm_start=warm_start,
        target_config=target.architecture(),
        head=Head.describe(head),
        head_code=fingerprint(type(head))["code"],
        loss_code=fingerprint(loss),
    )
    return options_of(config).without(*_FREE_TO_CHANGE) | inputs | later | algorithms("features", "training")


def _architecture(config: TrainConfig) -> plugins.Factory:
    return plugins.find("architecture", config.arch, ARCHITECTURES)


def head_to_start_from(config: TrainConfig, target: Model) -> Head:
    name = head_for(target) if config.init == "shipped" else config.init  # Here the word wins over a folder's name.
    require(name, f"No head ships for {target.origin.name}. Give init a head's folder or name.")
    return load_head(str(name), target, arch=None if config.arch in ARCHITECTURES else config.arch)


def _first_head(target: Model, corpus: Corpus, config: TrainConfig, init: Head | None) -> Head:
    require(init is None or config.init is None, "Give init as a head or in the config, not both.")
    if config.init is not None:
        init = head_to_start_from(config, target)
    if init is not None:
        # The command line lists every option, so only one that differs from its default counts as given.
        given = options_of(_architecture(config).config(config.arch_options)) if config.arch_options else Fields()
        changed = [name for name, value in given.items() if value != given.defaults.get(name, value)]
        require(not changed, f"A warm start keeps the head's own options, so {', '.join(changed)} cannot be set.")
        if (
            config.arch != TrainConfig.arch
            and config.arch in ARCHITECTURES
            and type(init) is not ARCHITECTURES[config.arch]
        ):
            warn("arch has no effect, since a warm start keeps the head's own architecture.")
        init.check_fits(target)
        head = with_params(init, trainable(init))
        head.notes = nnx.static(Notes(init.notes, trained=True))
        return head
    factory = _architecture(config)
    vocabulary = corpus.draft_vocabulary(config.draft_vocab, target.vocab_size)
    head = factory(config.arch_options, target=target, vocabulary=vocabulary, rngs=nnx.Rngs(config.seed))
    require(isinstance(head, Head), f"The architecture {config.arch} must build a jspec.Head.")
    head.check_fits(target)
    head.notes = nnx.static(Notes(arch=config.arch, options=dataclasses.asdict(factory.config(config.arch_options))))
    if head.take_weights_from(target):
        say(f"Fine-tuning the weights that {target.origin.name} has for this head.")
        head.notes["trained"] = True
    elif vocabulary is not None and head.vocabulary is None and config.draft_vocab != TrainConfig.draft_vocab:
        warn("draft_vocab has no effect, since this head drafts every token. To train faster, set sampled_vocab.")
    return head
