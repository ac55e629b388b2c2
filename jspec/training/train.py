"""Train a head: plan the run, claim its folder, run the loop, and save."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from jspec.common.console import say, warn
from jspec.common.errors import out_of_memory, require
from jspec.common.pytrees import Notes
from jspec.common.sharding import on_any_host, to_host
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.data.corpus import Corpus
from jspec.data.sample import CorpusSample
from jspec.heads.files import load_head, write_head
from jspec.heads.head import Head
from jspec.hidden_states.store import delete_features
from jspec.models.outline import Outline
from jspec.models.weights import cast
from jspec.storage.files import PathLike
from jspec.training.config import TrainConfig
from jspec.training.features import OWN_FOLDER
from jspec.training.first_head import head_to_start_from
from jspec.training.hosts import is_first_host
from jspec.training.log import check_loggers
from jspec.training.loop import Run
from jspec.training.losses import Loss
from jspec.training.plan import Plan, plan_training
from jspec.training.run_folder import run_folder, stored_first_weights


@out_of_memory("training", "Raise accumulate, or lower batch_tokens, row_length, unroll or draft_vocab.")
def train(
    target: Outline,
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
        target: The model that the head will draft for. With `hidden_states` in the config, its layers are not needed,
            so `load_target(..., layers=False)` will do, also for a family that jspec does not run.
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
    require(optimizer is None or hasattr(optimizer, "update"), "optimizer must be optax's, such as optax.adam(1e-4).")
    check_loggers(given)
    target = target.run_elsewhere() if given.hidden_states.hidden_states else target.load()
    target.check_provenance(corpus.target, "The corpus")
    init = init if given.init is None else head_to_start_from(given, target, stored_first_weights(out))
    plan = plan_training(target, corpus, given, out, init, loss, optimizer)
    head, config, held_out = plan.head, plan.config, plan.held_out
    steps_per_epoch = len(plan.packing) / plan.rows_per_step

    with contextlib.ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory(prefix="jspec-")) if out is None else out
        stored = stack.enter_context(run_folder(place, plan.identity, given, plan.defaults, steps_per_epoch))
        folder = stored.path
        if stored.is_finished:
            say(f"{folder} is already trained." + (" There is no step to profile." if profile else ""))
            return load_head(folder, target, arch=head.notes.get("arch"))
        _say_what_was_chosen(given, plan, optimizer is not None)
        if plan.validation_prompts:
            held_out = _validation_replies(target, plan, folder)
        elif head.notes.get("trained") and not held_out and config.steps:
            say("Nothing will measure whether this head gets better. For that, set validation_samples.")

        @functools.cache
        def notes() -> Notes:
            seen = plan.corpus.prompt_digests() | set(head.notes.get("training_prompts", "").split())
            training = plan.identity | {"steps": config.steps, "learning_rate": config.learning_rate}
            training |= {"extended_from": stored.extended_from} if stored.extended_from else {}
            return Notes(
                head.notes, target=target.identity(), training=training, training_prompts=" ".join(sorted(seen))
            )

        head.notes.pop("validation", None)  # That of the head it starts from.
        trained = Run(target, plan, held_out, notes, folder, out is not None, profile, on_metrics).fit()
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


def _say_what_was_chosen(given: TrainConfig, plan: Plan, own_optimizer: bool) -> None:
    names = ["unroll", "sampled_vocab", *([] if own_optimizer else ["optimizer", "learning_rate"])]
    chosen = {name: getattr(plan.config, name) for name in names if getattr(given, name) is None}
    chosen |= {"draft_vocab": None if given.draft_vocab else len(plan.head.token_ids())}
    chosen |= {f"arch.{key}": value for key, value in plan.config.arch_options.items() if key not in given.arch_options}
    if listed := ", ".join(f"{name} {value}" for name, value in chosen.items() if value is not None):
        say(f"With the recipe {plan.defaults.recipe}, the defaults are: {listed}.")


def _validation_replies(target: Outline, plan: Plan, folder: Path) -> list[CorpusSample]:
    """The target's greedy replies to the validation prompts, kept beside the run."""
    require(jax.process_count() == 1, "On several hosts, use validation_samples and no validation_prompts.")
    say("The target replies to the validation prompts.")
    lengths = CorpusConfig(max_length=plan.packing.length)
    replies = build_corpus(
        target, None, plan.validation_prompts, lengths, out=folder / "validation", kernel=plan.config.kernel
    )
    if shared := len({sample.prompt for sample in replies} & plan.corpus.prompt_digests()):
        warn(f"The corpus holds {shared} of the validation prompts. That flatters acceptance.")
    return list(replies)
