"""Train a head: set up, loop, checkpoint, save."""

import contextlib
import dataclasses
import math
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jspec.common.console import announced, progress, say, warn
from jspec.common.errors import JspecError, out_of_memory, require
from jspec.common.profiling import profiled
from jspec.common.pytrees import Notes, take_rows
from jspec.common.sharding import DATA, on_any_host, place, to_host
from jspec.core import plugins
from jspec.data.corpus import Corpus, CorpusSample
from jspec.heads.eagle import ARCHITECTURES
from jspec.heads.files import load_head, save_head
from jspec.heads.head import Head
from jspec.heads.shipped import head_for
from jspec.models.checkpoint import read_weights
from jspec.models.fused_mlp import separate_mlps
from jspec.models.model import Model
from jspec.models.weights import cast, weights_digest
from jspec.storage.files import PathLike
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import Fields, algorithms, folder_of, later_facts, options_of
from jspec.training.checkpoints import Checkpoints
from jspec.training.config import TrainConfig
from jspec.training.features import choose_cache, compute_features
from jspec.training.hosts import claimed, is_first_host
from jspec.training.log import Log, MetricsLog
from jspec.training.losses import LOSSES, Loss
from jspec.training.packing import Rows, anchor_mask, columns_for_step, pack, rows_for_step
from jspec.training.signals import deferred_signals
from jspec.training.step import Learned, Objective, train_step, trainable, with_params
from jspec.training.validation import Validation

FORMAT_VERSION = 1
RUN_FILE = "training.json"
MAX_AUTO_LENGTH = 2048
_FREE_TO_CHANGE = ("checkpoint_every", "validate_every", "tensorboard", "feature_folder")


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

    Returns:
        The head, in the target's dtype. `head.drafter()` runs it.
    """
    config, target = config or TrainConfig(), read_weights(target)
    require(out is not None or not config.tensorboard, "tensorboard needs out, to have somewhere to write.")
    require(out is not None or jax.process_count() == 1, "Training on several hosts needs out, a folder they share.")
    target.check_provenance(corpus.target, "The corpus")
    samples, held_out = _split(corpus, config, target)
    head = separate_mlps(_first_head(target, Corpus(samples), config, init))
    config.warn_of_idle_options(len(head.token_ids()), warm_start=bool(head.notes.get("trained")))
    if head.predicted_tokens is not None:
        if config.unroll not in (head.predicted_tokens, TrainConfig.unroll):
            warn(f"unroll has no effect, since this head always predicts {head.predicted_tokens} tokens.")
        config = dataclasses.replace(config, unroll=head.predicted_tokens)
    length = _row_length(samples, config, target, head)
    rows = pack(samples, length, config.unroll)
    require(rows.supervised.any(), f"No supervised token lies within the row_length of {length}. Raise it.")
    chosen = loss or config.loss or vars(head).get("default_loss") or type(head).default_loss
    loss = plugins.find("loss", chosen, LOSSES).build if isinstance(chosen, str) else chosen
    objective = Objective(
        config.build_optimizer(),
        loss,
        config.unroll,
        config.unroll_decay,
        head.default_input_noise if config.input_noise is None else config.input_noise,
        config.accumulate,
        jax.default_backend() != "cpu" if config.remat is None else config.remat,
        int(anchor_mask(rows.supervised, config.unroll).sum(axis=1).max()),
        config.kernel_for(target),
    )
    settings = _identity(target, corpus, config, head, loss)
    prompts = Corpus(samples).prompt_digests() | set(head.notes.get("training_prompts", "").split())
    notes = Notes(head.notes, target=target.identity(), training=settings, training_prompts=" ".join(sorted(prompts)))

    with contextlib.ExitStack() as stack:
        place_for_run = stack.enter_context(tempfile.TemporaryDirectory(prefix="jspec-")) if out is None else out
        folder = folder_of(place_for_run, RUN_FILE, FORMAT_VERSION, settings)
        stack.enter_context(claimed(folder / RUN_FILE, FORMAT_VERSION, settings))
        if (folder / "config.json").exists():
            say(f"{folder} is already trained." + (" There is no step to profile." if profile else ""))
            return load_head(folder, target, arch=head.notes.get("arch"))
        head = _fit(head, target, rows, config, objective, held_out, folder, out is not None, profile)
        head.notes = nnx.static(Notes(notes, trained=True))
        if out is not None:
            whole = to_host(head)
            if is_first_host():
                save_head(whole, folder)
                shutil.rmtree(folder / "features", ignore_errors=True)
            on_any_host(0)
    return cast(head, target.dtype)


def _identity(target: Model, corpus: Corpus, config: TrainConfig, head: Head, loss: Loss) -> Fields:
    inputs: dict[str, Any] = {
        "corpus": corpus.digest(),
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


def _split(corpus: Corpus, config: TrainConfig, target: Model) -> tuple[list[CorpusSample], list[CorpusSample]]:
    count = config.validation_samples
    require(
        count < len(corpus.samples), f"validation_samples is {count}, but the corpus has only {len(corpus.samples)}."
    )
    largest = max(int(sample.token_ids.max()) for sample in corpus.samples)
    require(largest < target.vocab_size, f"The corpus has the token id {largest}, which the target does not.")
    held_out = corpus.samples[:count]  # The first, so that they stay the same when a corpus is extended.
    asked = {sample.prompt for sample in held_out} - {""}
    samples = [sample for sample in corpus.samples[count:] if sample.prompt not in asked]
    require(samples, "Every sample shares its prompt with a held-out one. Lower validation_samples.")
    return samples, held_out


def _row_length(samples: list[CorpusSample], config: TrainConfig, target: Model, head: Head) -> int:
    longest = max(len(sample.token_ids) for sample in samples)
    roomy = max(longest, min(2 * longest, 512))  # Rows that hold a few samples need less padding.
    # Training's attention has no window, so a row must fit inside the head's.
    most = min([target.max_positions, *filter(None, head.windows)])
    length = min(config.row_length or min(-(-roomy // 32) * 32, MAX_AUTO_LENGTH), most)
    if length < (config.row_length or 0):
        warn(f"row_length is lowered to {length}, the most that this target and head can see.")
    if cut := sum(len(sample.token_ids) > length for sample in samples):
        warn(f"{cut} of {len(samples)} samples are cut to the row_length of {length}.")
    return length


def _first_head(target: Model, corpus: Corpus, config: TrainConfig, init: Head | None) -> Head:
    require(init is None or config.init is None, "Give init as a head or in the config, not both.")
    if config.init is not None:
        name = head_for(target) if config.init == "shipped" else config.init
        require(name, f"No head ships for {target.origin.name}. Give init a head's folder or name.")
        init = load_head(str(name), target, arch=None if config.arch in ARCHITECTURES else config.arch)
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
    return head


def _fit(
    head: Head, target: Model, rows: Rows, config: TrainConfig, objective: Objective, held_out: list[CorpusSample],
    folder: Path, keep: bool, profile: PathLike | None,
) -> Head:  # fmt: skip
    """`keep` says that the folder outlives the call, so that checkpoints are worth writing."""
    total, length = rows.tokens.shape
    per_step = config.accumulate * max(1, round(config.batch_tokens / length / config.accumulate))
    say(f"Training {config.steps} steps of {per_step} x {length} tokens: {config.steps * per_step / total:.1f} epochs.")
    mesh = target.mesh
    if mesh is not None and per_step // config.accumulate % mesh.shape[DATA]:
        whole = config.accumulate * mesh.shape[DATA] * length
        raise JspecError(
            f"{per_step // config.accumulate} rows a pass do not divide over data_parallel {mesh.shape[DATA]}. "
            f"Make batch_tokens a multiple of {whole}."
        )
    cache = choose_cache(target, head.taps, config, folder, rows.tokens.size, recur=config.steps * per_step > total)

    def taps_in(row: Rows) -> np.ndarray:
        if cache:
            cache.fill(row, quiet=True)
        features = cache.read(row) if cache else to_host(compute_features(target, row, head.taps, objective.kernel))
        return features[0, :, : -target.hidden_size].astype(target.dtype)

    validation = Validation(target, held_out, taps_in, length) if held_out else None
    head.calibrate(taps_in(take_rows(rows, [0]))[rows.samples[0] >= 0])
    ids = to_host(head.token_ids())
    frequency = np.bincount(rows.tokens[rows.supervised], minlength=target.vocab_size)[ids]
    head = place(head, mesh)
    params = trainable(head)
    learned = place(Learned(params, objective.optimizer.init(params)), mesh)
    checkpoints = Checkpoints(folder / "checkpoints") if keep else None
    first, learned = checkpoints.restore(learned) if checkpoints else (0, learned)
    if first:
        say(f"Resuming from step {first}.")
    batches = [rows_for_step(step, per_step, total, config.seed) for step in range(config.steps)]
    if cache and first < config.steps:
        cache.fill(take_rows(rows, np.unique(batches[first:])))
    seen = np.cumsum([rows.supervised[batch].sum() for batch in batches])

    with (
        contextlib.closing(MetricsLog(folder, first, config.tensorboard) if is_first_host() else Log()) as log,
        announced("Compiling the training step, and training"),
        progress("Training", config.steps, first) as update,
        deferred_signals() as signals,
    ):
        for step, batch in enumerate(batches[first:], start=first + 1):
            key = jax.random.fold_in(jax.random.PRNGKey(config.seed), step)
            chosen, columns = take_rows(rows, batch), None
            if config.sampled_vocab:
                in_batch = np.isin(ids, chosen.tokens[chosen.supervised])
                columns = columns_for_step(step, config.sampled_vocab, frequency, in_batch, config.seed)
            inputs = place((chosen, cache and cache.read(chosen)), mesh, DATA)
            with profiled(profile if step == min(first + 2, config.steps) else None):  # The first step compiles.
                learned, metrics = train_step(learned, head, target, *inputs, np.asarray(key), objective, columns)
                measured = {name: value.tolist() for name, value in metrics.items()}
            row: dict[str, Any] = {"step": step, "tokens": int(seen[step - 1]), **measured}
            if not math.isfinite(row["loss"] + row["gradient_norm"]):
                kept = (
                    f" The checkpoint of step {checkpoints.latest} is intact."
                    if checkpoints and checkpoints.latest
                    else ""
                )
                raise JspecError(
                    f"The loss or its gradient is not finite at step {step}.{kept} Try a lower learning_rate."
                )
            if validation and (step % config.validate_every == 0 or step == config.steps):
                row["acceptance_length"] = validation.acceptance_length(
                    with_params(head, cast(learned.params, target.dtype))
                )
                say(f"Step {step}: held-out acceptance length {row['acceptance_length'] or math.nan:.3f}.")
            log.add(row)
            update(step, f"loss {row['loss']:.3f}, accuracy {row['accuracy'][0]:.0%}")
            stop = on_any_host(signals[0] if signals else 0)
            if checkpoints and (stop or step % config.checkpoint_every == 0 or step == config.steps):
                checkpoints.save(step, learned)
                log.plot()
            if stop:
                say(f"Stopped at step {step}." + (" Run the same command to go on." if checkpoints else ""))
                raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
    head = with_params(head, learned.params)
    head.finish()
    return head
