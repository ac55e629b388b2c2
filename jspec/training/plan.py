"""From the options that were given to all that a run is: its first head, its rows, its objective and its identity."""

import re
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax
import pyarrow.compute

from jspec.build import build_decoder
from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.common.sharding import DATA
from jspec.core import plugins
from jspec.core.tree import DEFAULT_WIDTH
from jspec.data.corpus import Corpus
from jspec.data.prompt import Prompt
from jspec.data.prompts import load_prompts
from jspec.data.sample import CorpusSample
from jspec.data.sample_table import SampleTable
from jspec.evaluation.evaluate import describe_prompts
from jspec.heads.head import Head
from jspec.hidden_states.opening import open_source
from jspec.hidden_states.outside import OutsideSource
from jspec.models.outline import Outline
from jspec.models.weights import weights_digest
from jspec.storage.files import PathLike
from jspec.storage.fingerprints import fingerprint, source_digest
from jspec.storage.identity import algorithms, digest, without
from jspec.training.config import TrainConfig
from jspec.training.first_head import borrow_from, copy_to_train, new_head
from jspec.training.losses import LOSSES, Loss, corpus_token, regression
from jspec.training.objectives import Objective
from jspec.training.own_trees import OwnTree
from jspec.training.packing import Packing
from jspec.training.recipes import Defaults, best_defaults, row_length
from jspec.training.run_folder import deciding_options, stored_defaults
from jspec.training.step import trainable

_FIRST_LABEL = 2  # The head reads the state of token 0 and token 1, so token 2 is the first that it can predict.


@dataclass(frozen=True)
class Plan:
    config: TrainConfig  # With its defaults filled in, and its length in steps.
    defaults: Defaults
    head: Head
    corpus: Corpus  # Without the held-out samples.
    packing: Packing
    rows_per_step: int
    objective: Objective
    source: OutsideSource | None  # Of the hidden states. With None, jspec runs the target.
    held_out: list[CorpusSample]
    validation_prompts: list[Prompt] | None
    identity: dict[str, Any]


def plan_training(
    target: Outline, corpus: Corpus, given: TrainConfig, out: PathLike | None, init: Head | None, loss: Loss | None,
    optimizer: optax.GradientTransformation | None,
) -> Plan:  # fmt: skip
    """A run that `out` holds already keeps the defaults that it began with."""
    samples, held_out = _split(corpus.samples, 0 if given.validation_prompts else given.validation_samples, target)
    inputs = {"corpus": corpus.digest(), "target_weights": target.weights_digest()}
    if init is not None:
        init = copy_to_train(init, target, given)
        inputs["first_weights"] = weights_digest(init)
    # Every host asks for the best defaults, since choosing a kernel makes them wait for each other.
    best = best_defaults(given, target, samples, init is not None)
    defaults = stored_defaults(out, given, inputs) or best
    config = defaults.fill(given)

    trained_on = Corpus(samples)
    head = new_head(target, trained_on, config) if init is None else init
    warm_start = bool(head.notes.get("trained"))
    if init is not None:
        borrow_from(target, head, defaults.follows_target)
    elif warm_start:  # Random first weights are left out: they follow from the seed, but for their last bits.
        inputs["first_weights"] = weights_digest(head)
    _warn_of_idle_options(given, config, head, target, optimizer is not None)
    config = replace(config, unroll=head.predicted_tokens or config.unroll)

    packing = _packed(samples, config, target, head, defaults.longest_row)
    rows_per_step = _rows_per_step(config, packing.length, target)
    settled = defaults.settle(config, len(packing) / rows_per_step, warm_start)
    objective = _objective(settled, head, target, packing, loss, optimizer)
    if config.target_temperature and objective.loss in (corpus_token, regression):
        warn(f"target_temperature has no effect on the loss {objective.loss.__name__}.")
    prompts = None
    if config.validation_prompts:
        prompts = load_prompts(config.validation_prompts, subset=config.validation_samples or None)
    if prompts or held_out:
        build_decoder(target, head.drafter(), **config.validation_tree())  # Refuses a tree that it cannot draft.
    source = open_source(config.hidden_states, target, head.taps) if config.hidden_states.hidden_states else None
    identity = {
        **deciding_options(config, defaults, init is not None),
        **inputs,
        **_models_and_code(target, head, objective.loss),
        "hidden_states": source and without(source.identity(), "algorithms", "weights", "config", "dtype"),
        "own_optimizer": optimizer and _program_of(optimizer, head),
        "validation_set": prompts and describe_prompts(prompts),
        "corrects_sampling": bool(config.sampled_vocab) and defaults.corrects_sampling,
        "samples_left_out": len(samples) - len(packing.table),
    }
    return Plan(
        settled, defaults, head, trained_on, packing, rows_per_step, objective, source, held_out, prompts, identity
    )


def _split(table: SampleTable, count: int, target: Outline) -> tuple[SampleTable, list[CorpusSample]]:
    """Hold out the first `count` samples, which stay the same when a corpus is extended, and all that repeat them."""
    require(count < len(table), f"validation_samples is {count}, but the corpus has only {len(table)}.")
    largest = table.largest_id
    require(largest < target.vocab_size, f"The corpus has the token id {largest}, which the target does not.")
    if not count:
        return table, []
    prompts = table.column("prompt")
    repeats = pyarrow.compute.and_(
        pyarrow.compute.is_in(prompts, prompts[:count]), pyarrow.compute.not_equal(prompts, "")
    )
    rest = table.take(~(repeats.to_numpy(zero_copy_only=False) | np.isin(table.picks, table.picks[:count])))
    require(len(rest), "Every sample shares its prompt with a held-out one. Lower validation_samples.")
    if repeated := len(table) - len(rest) - count:
        say(f"{repeated} more samples are left out of training, since each shares its prompt with a held-out one.")
    return rest, list(table.take(slice(count)))


def _packed(table: SampleTable, config: TrainConfig, target: Outline, head: Head, longest_row: int) -> Packing:
    # Unrolled attention has no window, so a row must fit inside the head's.
    windows = filter(None, head.windows if head.trains_on == "anchors" else ())
    length = min([row_length(table, config, target, longest_row), *windows])
    if length < (config.row_length or 0):
        warn(f"row_length is lowered to {length}, the most that this target and head can see.")
    is_useful = table.supervised_between(_FIRST_LABEL, length) > 0
    require(is_useful.any(), f"No supervised token lies within the row_length of {length}. Raise it.")
    if left_out := np.sum(~is_useful):
        warn(f"{left_out} of {len(table)} samples are left out: their replies lie past the row_length of {length}.")
    if cut := np.sum(is_useful & (table.lengths > length)):
        lost = table.supervised_between(length)[is_useful].sum()
        warn(f"{cut} of {len(table)} samples are cut to the row_length of {length}, losing {lost} supervised tokens.")
    return Packing(table.take(is_useful), length, config.unroll or 1)


def _warn_of_idle_options(
    given: TrainConfig, config: TrainConfig, head: Head, target: Outline, own_optimizer: bool
) -> None:
    warm_start = bool(head.notes.get("trained"))
    judged = given if own_optimizer else replace(given, optimizer=config.optimizer)
    judged.warn_of_idle_options(len(head.token_ids()), warm_start, own_optimizer)
    if head.predicted_tokens is not None and given.unroll not in (None, head.predicted_tokens):
        warn(f"unroll has no effect, since this head always predicts {head.predicted_tokens} tokens.")
    idle = "unroll_decay" if head.trains_on == "blocks" else "anchors"
    if getattr(given, idle) is not None:
        warn(f"{idle} has no effect with this architecture.")
    if not warm_start and head.vocabulary is None and (given.draft_vocab or target.vocab_size) < target.vocab_size:
        warn("draft_vocab has no effect, since this head drafts every token. To train faster, set sampled_vocab.")


def _rows_per_step(config: TrainConfig, length: int, target: Outline) -> int:
    assert config.batch_tokens is not None
    per_pass = max(1, round(config.batch_tokens / length / config.accumulate))
    devices = 1 if target.mesh is None else target.mesh.shape[DATA]
    require(
        per_pass % devices == 0,
        f"{per_pass} rows a pass do not divide over data_parallel {devices}. "
        f"Make batch_tokens a multiple of {config.accumulate * devices * length}.",
    )
    return config.accumulate * per_pass


def _objective(
    config: TrainConfig, head: Head, target: Outline, packing: Packing, loss: Loss | None,
    optimizer: optax.GradientTransformation | None,
) -> Objective:  # fmt: skip
    chosen = loss or config.loss or vars(head).get("default_loss") or type(head).default_loss
    return Objective(
        optimizer or config.build_optimizer(),
        plugins.find("loss", chosen, LOSSES).build if isinstance(chosen, str) else chosen,
        input_noise=head.default_input_noise if config.input_noise is None else config.input_noise,
        remat=jax.default_backend() != "cpu" if config.remat is None else config.remat,
        queries=packing.most_anchors,
        kernel=config.kernel_for(target),
        logit_cap=target.logit_cap,
        own_tree=own_tree_of(config, head),
        **{
            name: getattr(config, name)
            for name in ("unroll", "unroll_decay", "accumulate", "anchors", "target_temperature")
        },
    )


def own_tree_of(config: TrainConfig, head: Head) -> OwnTree | None:
    if not (config.own_tree_width or config.own_tree_nodes):
        return None
    require(
        head.trains_on != "blocks",
        "A block head cannot train on its own trees. Leave own_tree_width and own_tree_nodes out. The loss "
        "expected_length also weights each slot by its chance of being reached.",
    )
    require(
        not config.own_tree_nodes or (head.trains_on, type(head).predict) == ("anchors", Head.predict),
        f"own_tree_nodes needs a head that drafts as EAGLE does, and {type(head).__name__} does not. "
        "Give only own_tree_width.",
    )
    return OwnTree(config.own_tree_width or DEFAULT_WIDTH, config.own_tree_nodes)


def _program_of(optimizer: optax.GradientTransformation, head: Head) -> str:
    """An optimiser is a pair of closures, so it is known by what they compute."""
    traced = jax.make_jaxpr(lambda params: optimizer.update(params, optimizer.init(params), params))(trainable(head))
    return digest([re.sub(r"0x[0-9a-f]+", "", str(traced)), [np.asarray(value).tolist() for value in traced.consts]])


def _models_and_code(target: Outline, head: Head, loss: Loss) -> dict[str, Any]:
    head_class = fingerprint(type(head))
    return {
        "dtype": target.dtype.name,
        "target_config": target.architecture(),
        "warm_start": bool(head.notes.get("trained")),
        "head": Head.describe(head),
        "source": [source_digest(type(head)), source_digest(loss)],
        "head_code": head_class["code"],
        "loss_code": fingerprint(loss),
        **without(head_class, "state", "code"),
        **algorithms("features", "training"),
    }
