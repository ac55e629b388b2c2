"""The values that a run's unset options get. They follow the target and the corpus."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jspec.common.sharding import DATA
from jspec.core import plugins
from jspec.data.sample_table import SampleTable
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.eagle import can_be_wired, default_taps
from jspec.models.outline import Outline
from jspec.training.config import DEFAULTS, TrainConfig, with_defaults
from pallas_kernels.common import power_of_2_from

_RECIPES: dict[str, dict[str, Any]] = {
    "plain": {},
    # With the wired start, the winner of experiments/shipped_head/search.py.
    "small": {"optimizer": "muon", "learning_rate": 5e-3, "sampled_vocab": 2048},
    # The EAGLE-3 authors' unrolling and rate, and a draft vocabulary of the size that their heads have.
    "large": {"unroll": 7, "draft_vocab": 32_000, "learning_rate": 5e-5, "batch_tokens": 16_384},
}
_WIRED = {"wired": True, "rope_theta": 1e9}
_LARGE_HIDDEN_SIZE, _LARGE_TOKENS = 2048, 50_000_000  # In a shorter run, the low rate of `large` learns little.
_VOCABULARY_SIZES = 8192, 32_768
_WHOLE_VOCABULARY = "eagle1", "dflash", "dflash2", "dspark", "assistant"  # Their formats cannot hold a reduced one.
_ADAMW_WIDTH = 1024  # Above this, AdamW's best rate falls with the width (Yang et al., 2022, arXiv:2203.03466).
_LONGEST_ROW = 16_384
_DENSE_SCORES = 1 << 29  # The attention scores of one row, where no kernel spares holding them all: 2 GB.


@dataclass(frozen=True)
class Defaults:
    """A run stores these, so that it goes on as it began whatever a later jspec would choose."""

    recipe: str
    options: dict[str, Any]
    """For the fields of `TrainConfig`."""
    arch_options: dict[str, Any]
    longest_row: int
    """The limit on a row length that is left to follow the samples."""
    rate_factor: float = 1.0
    """On the optimiser's own default rate."""
    least_warmup: int = 0
    """In steps, however short the run."""
    follows_target: bool = True
    """Whether a warm start gives up output rows that were a copy of another target's."""
    corrects_sampling: bool = True
    """Whether each token of a sampled vocabulary counts for those that it stands for."""
    recorded_arch_options: dict[str, Any] | None = None
    """Those in the run's identity, if it may have left out some that had their defaults."""

    def fill(self, config: TrainConfig) -> TrainConfig:
        """`config`, with these values for the options that it leaves unset."""
        filled = with_defaults(config, self.options)
        of_head = {name: value for name, value in self.arch_options.items() if config.arch_options.get(name) is None}
        return replace(filled, arch_options=config.arch_options | of_head, sampled_vocab=filled.sampled_vocab or None)

    def settle(self, config: TrainConfig, steps_per_epoch: float, warm_start: bool) -> TrainConfig:
        """`config`, with its steps, its learning rate and its warm-up."""
        settled = config.settled(steps_per_epoch, warm_start)
        rate = self.rate_factor * (settled.learning_rate or 0)
        warm_up = max(self.least_warmup, settled.warmup_steps or 0) or settled.warmup_steps
        config = replace(config, steps=settled.steps, epochs=None)
        return with_defaults(config, {"learning_rate": rate, "warmup_steps": warm_up})


def best_defaults(config: TrainConfig, target: Outline, samples: SampleTable, has_init: bool) -> Defaults:
    """The best known values for what `config` leaves unset, when training on `samples`."""
    tokens = int(samples.lengths.sum())
    recipe = config.recipe or _recipe_for(config, target, tokens, has_init)
    values = DEFAULTS | _RECIPES[recipe]

    # A rate or betas given with no optimiser and no recipe mean AdamW. A recipe's rate suits only its own optimiser.
    means_adamw = config.recipe is None and (config.learning_rate or config.betas)
    optimizer = config.optimizer or ("adamw" if means_adamw else values["optimizer"])
    if optimizer != values["optimizer"]:
        values.pop("learning_rate", None)
    values["optimizer"] = optimizer

    longest_row = _longest_row(config, target)
    length = row_length(samples, config, target, longest_row)
    rows_at_once = config.accumulate * (1 if target.mesh is None else target.mesh.shape[DATA])
    if rows_at_once > 1 or length > values["batch_tokens"]:
        values["batch_tokens"] = rows_at_once * length * max(1, round(values["batch_tokens"] / length / rows_at_once))
    batch_tokens = config.batch_tokens or values["batch_tokens"]
    if tokens > values["steps"] * batch_tokens:
        values |= {"steps": None, "epochs": 1.0}

    if has_init or config.arch == "mtp":  # Such a head has its vocabulary already.
        values["draft_vocab"] = target.vocab_size
    elif config.arch in _WHOLE_VOCABULARY:
        values |= {"draft_vocab": target.vocab_size, "sampled_vocab": _vocabulary_size(target, samples)}
    elif "draft_vocab" not in values:
        values["draft_vocab"] = _vocabulary_size(target, samples)
    vocabulary = min(config.draft_vocab or values["draft_vocab"], target.vocab_size)
    # The sample must have room for all of a batch's own tokens.
    if (sampled := values.pop("sampled_vocab", None)) and max(sampled, batch_tokens) < vocabulary:
        values["sampled_vocab"] = max(sampled, batch_tokens)

    of_head = _wired_start(config, target, vocabulary) if recipe == "small" else {}
    rate_factor = min(1.0, _ADAMW_WIDTH / target.hidden_size) if optimizer == "adamw" else 1.0
    return Defaults(recipe, values, of_head, longest_row, rate_factor)


def _recipe_for(config: TrainConfig, target: Outline, tokens: int, has_init: bool) -> str:
    if has_init or config.arch != "eagle3":
        return "plain"
    if config.steps is not None:
        tokens = min(tokens, config.steps * (config.batch_tokens or _RECIPES["large"]["batch_tokens"]))
    is_long = tokens * min(config.epochs or 1, 1) >= _LARGE_TOKENS
    return "large" if is_long and target.hidden_size >= _LARGE_HIDDEN_SIZE else "small"


def row_length(table: SampleTable, config: TrainConfig, target: Outline, longest_row: int) -> int:
    """The one in `config`, or else one that fits the longest sample, up to `longest_row`."""
    longest = int(table.lengths.max())
    roomy = max(longest, min(2 * longest, 512))  # Rows that hold a few samples need less padding.
    return min(config.row_length or min(-(-roomy // 32) * 32, longest_row), target.max_positions)


def _longest_row(config: TrainConfig, target: Outline) -> int:
    if config.kernel_for(target) != "xla":
        return _LONGEST_ROW
    return min(math.isqrt(_DENSE_SCORES // target.layer_config.heads) // 1024 * 1024, _LONGEST_ROW)


def _vocabulary_size(target: Outline, samples: SampleTable) -> int:
    """Twice the tokens that the corpus has, since new text brings new ones, and twice the hidden size."""
    seen = np.count_nonzero(samples.token_counts(target.vocab_size))
    least, most = _VOCABULARY_SIZES
    return min(max(power_of_2_from(2 * max(int(seen), target.hidden_size)), least), most)


def _wired_start(config: TrainConfig, target: Outline, vocabulary: int) -> dict[str, Any]:
    """On EAGLE-3's own taps, which every server reads."""
    given = plugins.find("architecture", config.arch, ARCHITECTURES).config(config.arch_options)
    if not config.arch_options.get("wired", True) or not can_be_wired(given, target, vocabulary):
        return {}
    return _WIRED | ({"taps": default_taps(len(target.layers))} if len(target.layers) >= 7 else {})
