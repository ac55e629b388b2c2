"""How a head is trained."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import optax

from jspec.common.console import warn
from jspec.common.errors import require
from jspec.common.options import Location, group
from jspec.devices.kernels import KernelName, resolve_kernel
from jspec.drafters.growth.best_first import BestFirst
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.models.outline import Outline
from pallas_kernels.back_ends import Kernel

# What unset options get, unless a recipe, the target or the corpus calls for something else.
DEFAULTS: dict[str, Any] = {
    "steps": 1000,
    "batch_tokens": 2048,
    "unroll": 3,
    "unroll_decay": 0.8,
    "anchors": 512,
    "optimizer": "adamw",
    "weight_decay": 0.0,
    "lr_schedule": "cosine",
    "clip_norm": 1.0,
    "betas": (0.9, 0.95),
    "validate_every": 200,
}
_LEARNING_RATES = {"adamw": 1.5e-3, "muon": 1e-2}
_WARM_START_RATES = {"adamw": 3e-4, "muon": 2e-3}  # The rates for a new head would wreck a trained one.
_WARM_START_STEPS = 50  # Adam's first steps move every weight by the whole rate, however small its gradient.
_FLOOR = 1 / 20  # Of the peak rate, where the warm-up begins and the decay ends.
_CHOICES = {
    "optimizer": ("adamw", "muon"),
    "features": ("auto", "compute", "cache"),
    "lr_schedule": ("cosine", "linear", "constant"),
    "recipe": ("small", "large", "plain"),
}
_COUNTS = (
    "anchors",
    "batch_tokens",
    "accumulate",
    "unroll",
    "draft_vocab",
    "validate_every",
    "checkpoint_every",
    "own_tree_width",
)
_COUNTS_FROM_0 = "steps", "warmup_steps", "validation_samples", "seed"
_WEIGHTS = "weight_decay", "input_noise", "unroll_decay", "clip_norm"


@dataclass(frozen=True)
class TrainConfig:
    """How `train` trains a head. An option that is None is unset, and gets its default when the run begins."""

    arch: str = "eagle3"
    """eagle3, eagle1, dflash, dflash2, dspark, mtp, assistant, or your own as path/file.py:Class or module:Class. Its
    own options are --arch.NAME. In Python, it can also be the class itself."""
    arch_options: dict[str, Any] = field(default_factory=dict)
    """The fields of the architecture's config."""
    init: Location | None = None
    """Start from this head, or from 'shipped' for the one that ships, and keep its architecture and vocabulary."""
    steps: int | None = None
    """Optimiser steps. The default is 1000, or one pass over the corpus if that is more. More extend a stored run."""
    batch_tokens: int | None = None
    """Tokens per step, prompts included, rounded to whole packed rows. The default is 2048 or the recipe's, and at
    least a row for each device."""
    accumulate: int = 1
    """Split each step's rows into this many passes, to save memory."""
    row_length: int | None = None
    """Tokens per packed row; longer samples are cut. The default fits the longest sample, as memory allows."""
    unroll: int | None = None
    """Steps of training-time test. 1 turns it off. The default is 3, or the recipe's."""
    unroll_decay: float | None = None
    """Unroll step s has the weight decay ** s. The default is 0.8."""
    draft_vocab: int | None = None
    """The head drafts only this many of the corpus's most frequent tokens. The default is from 8192 to 32768, by the
    corpus, or all tokens where the head's formats need that."""
    sampled_vocab: int | None = None
    """Compute each step's loss over only this many draft tokens: the batch's own, and others by their frequency.
    0 is all of them. The default is the recipe's."""
    loss: str | None = None
    """cross_entropy, sharpened, corpus_token, dspark, eagle1, regression, acceptance, lk_hybrid, expected_length, or
    module:attr. The default is the architecture's."""
    input_noise: float | None = None
    """Add uniform noise of up to this size to the features. The default is the architecture's."""
    optimizer: Literal["adamw", "muon"] | None = None
    """The default is the recipe's. It is adamw if you give learning_rate or betas and name no recipe."""
    learning_rate: float | None = None
    """The peak rate. The default is the recipe's, or else 1.5e-3 for adamw and 1e-2 for muon, and in a warm start 3e-4
    and 2e-3. adamw's is lower in proportion for a hidden size above 1024."""
    weight_decay: float | None = None
    """Decoupled weight decay. The default is 0."""
    features: Literal["auto", "compute", "cache"] = "auto"
    """Get the features in every step, or once into a cache on disk. auto caches on a CPU, if rows recur and the
    target runs on this machine."""
    feature_folder: str | None = None
    """Keep cached features here, for other runs to share. By default they are deleted when training ends."""
    remat: bool | None = None
    """Recompute activations in the backward pass, to save memory. The default is on, except on a CPU."""
    kernel: KernelName = "auto"
    """auto is native on a CPU. On a GPU it is the first of mosaic, pallas and xla that suits it and passes a check."""
    validation_samples: int = 0
    """Hold out this many samples, and measure acceptance on them with the real decoder."""
    validate_every: int | None = None
    """Steps between measurements of held-out acceptance. The default is 200."""
    checkpoint_every: int = 200
    """Steps between checkpoints."""
    tensorboard: bool = False
    """Also write metrics for TensorBoard, which needs the tensorboard extra."""
    seed: int = 0
    """For the first weights, the order of rows and the noise."""
    epochs: float | None = None
    """Passes over the corpus, in place of steps."""
    warmup_steps: int | None = None
    """Steps over which the rate rises to its peak. The default is a twentieth of all. In a warm start at AdamW's
    default rate it is at least 50, or a quarter of a shorter run."""
    lr_schedule: Literal["cosine", "linear", "constant"] | None = None
    """After the warm-up, the rate falls like this to a twentieth of its peak, or stays. The default is cosine."""
    clip_norm: float | None = None
    """Scale the gradient down to this norm. The default is 1, and 0 is off."""
    betas: tuple[float, float] | None = None
    """AdamW's decay of its two moments. The default is 0.9 and 0.95."""
    validation_prompts: Location | None = None
    """Measure acceptance on the target's replies to these prompts, and hold nothing out of the corpus.
    validation_samples then says how many of them to take."""
    validation_depth: int | None = None
    """The depth of the tree that validation drafts. The default tree is the one that bench gives this head."""
    validation_width: int | None = None
    """Its width."""
    validation_nodes: int | None = None
    """Its nodes."""
    anchors: int | None = None
    """For a block head, the most blocks that each step draws from each row. The default is 512."""
    wandb: str | None = None
    """Also send metrics to this PROJECT or ENTITY/PROJECT of Weights & Biases, which needs the wandb extra."""
    recipe: Literal["small", "large", "plain"] | None = None
    """Values for the options that you leave unset. A new EAGLE-3 head gets small, or large for a wide target and much
    data. Any other gets plain."""
    hidden_states: HiddenStatesConfig = group(HiddenStatesConfig)
    """Where the target's hidden states come from, if jspec is not to run its layers. In Python, a string stands for
    a `HiddenStatesConfig` with only that: a folder, or 'transformers'."""
    target_temperature: float | None = None
    """Show the loss the target's distribution at this temperature. Below 1 suits greedy decoding. The default is 1."""
    own_tree_width: int | None = None
    """Also train the head to have the corpus's tokens among its this many likeliest, at each unroll step in turn."""
    own_tree_nodes: int | None = None
    """Also grow the head's own tree of this many nodes from every anchor, and train it to have the corpus's tokens in
    that tree. Its depth is unroll, and its width own_tree_width, or else 4."""

    def __post_init__(self) -> None:
        arch: Any = self.arch
        if not isinstance(arch, str):  # It is stored by name.
            require(
                "." not in getattr(arch, "__qualname__", "."), "arch must be a name, or a class at the top of its file."
            )
            object.__setattr__(self, "arch", f"{arch.__module__}:{arch.__qualname__}")
        source: Any = self.hidden_states
        if not isinstance(source, HiddenStatesConfig):
            object.__setattr__(self, "hidden_states", HiddenStatesConfig(source and str(source)))
        require(
            not (self.hidden_states.hidden_states and self.validation_prompts),
            "validation_prompts needs jspec to run the target. With hidden_states, use validation_samples.",
        )
        for name in _COUNTS + _COUNTS_FROM_0 + _WEIGHTS:
            value, least = getattr(self, name), int(name in _COUNTS)
            require(value is None or value >= least, f"{name} must be at least {least}, not {value}.")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            require(value is None or value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        require(not self.sampled_vocab or self.sampled_vocab >= 2, "sampled_vocab must be 0, or at least 2.")
        for name in ("learning_rate", "target_temperature"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{name} must be above 0.")
        require(self.own_tree_nodes is None or self.own_tree_nodes >= 2, "own_tree_nodes must be at least 2.")
        require(
            self.row_length is None or self.row_length > (self.unroll or 1) + 1, "row_length must exceed unroll + 1."
        )
        require(self.epochs is None or 0 < self.epochs < math.inf, f"epochs must be above 0, not {self.epochs}.")
        require(self.epochs is None or self.steps is None, "Give steps or epochs, not both.")
        require(
            self.betas is None or (len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)),
            "betas must be two numbers from 0 to below 1.",
        )
        require(
            self.recipe in (None, "plain") or (self.arch, self.init) == ("eagle3", None),
            f"The recipe {self.recipe} is for a new eagle3 head.",
        )
        BestFirst().shape(**self.validation_tree())

    def validation_tree(self) -> dict[str, Any]:
        """The `depth`, `width` and `nodes` of validation."""
        return {name: getattr(self, f"validation_{name}") for name in ("depth", "width", "nodes")}

    def settled(self, steps_per_epoch: float, warm_start: bool) -> Self:
        """A copy with its steps, from `steps_per_epoch`, and its learning rate, which is lower in a `warm_start`."""
        steps = self._value("steps") if self.epochs is None else math.ceil(self.epochs * steps_per_epoch)
        is_gentle = warm_start and (self.warmup_steps, self.learning_rate) == (None, None) and self.optimizer != "muon"
        warm_up = max(min(_WARM_START_STEPS, steps // 4), steps // 20) if is_gentle else self.warmup_steps
        return replace(self, steps=steps, epochs=None, learning_rate=self._rate(warm_start), warmup_steps=warm_up)

    def _value(self, name: str) -> Any:
        return DEFAULTS[name] if getattr(self, name) is None else getattr(self, name)

    def _rate(self, warm_start: bool = False) -> float:
        return self.learning_rate or (_WARM_START_RATES if warm_start else _LEARNING_RATES)[self._value("optimizer")]

    def warn_of_idle_options(self, vocabulary_size: int, warm_start: bool, own_optimizer: bool = False) -> None:
        """Warn of options that have no effect with this `vocabulary_size`, in a `warm_start`, or with an
        `own_optimizer`.
        """
        no_validation = not (self.validation_samples or self.validation_prompts) and "without validation_samples"
        optimizing = ("optimizer", "learning_rate", "weight_decay", "warmup_steps", "lr_schedule", "clip_norm", "betas")
        reasons = {
            **dict.fromkeys(
                ("validate_every", "validation_depth", "validation_width", "validation_nodes"), no_validation
            ),
            "betas": self.optimizer == "muon" and "with muon",
            **dict.fromkeys(optimizing if own_optimizer else (), "when train is given an optimizer"),
            "unroll_decay": (self.unroll == 1 and "with unroll 1")
            or (self.loss == "expected_length" and "with that loss"),
            "draft_vocab": warm_start and "in a warm start, which keeps the head's own vocabulary",
            "sampled_vocab": (self.sampled_vocab or 0) >= vocabulary_size and "unless it is below the draft vocabulary",
            "feature_folder": self.features == "compute" and "when features are computed",
        }
        for name, reason in reasons.items():
            if reason and getattr(self, name) is not None:
                warn(f"{name} has no effect {reason}.")

    def kernel_for(self, target: Outline) -> Kernel:
        """The back end that `kernel` means for `target` on this device."""
        return resolve_kernel(self.kernel, target, training=True)

    def schedule(self) -> Callable[[Any], Any]:
        """The learning rate as a function of the step."""
        peak, steps = self._rate(), self._value("steps")
        warm_up = max(1, steps // 20) if self.warmup_steps is None else self.warmup_steps
        rest = max(steps - warm_up, 1)
        decays = {
            "cosine": optax.cosine_decay_schedule(peak, rest, _FLOOR),
            "linear": optax.linear_schedule(peak, _FLOOR * peak, rest),
            "constant": optax.constant_schedule(peak),
        }
        rising = optax.linear_schedule(_FLOOR * peak, peak, max(warm_up, 1))
        return optax.join_schedules([rising, decays[self._value("lr_schedule")]], [warm_up])

    def build_optimizer(self) -> optax.GradientTransformation:
        """The optax optimiser, with its clipping. No recipe is applied: with no `optimizer` it is AdamW."""
        weight_decay, clip_norm = self._value("weight_decay"), self._value("clip_norm")
        if self.optimizer == "muon":
            update = optax.contrib.muon(self.schedule(), weight_decay=weight_decay)
        else:
            update = optax.adamw(self.schedule(), *self._value("betas"), weight_decay=weight_decay)
        return optax.chain(optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(), update)


def with_defaults(config: TrainConfig, defaults: Mapping[str, Any]) -> TrainConfig:
    """`config`, with these values for the options that it leaves unset. Steps and epochs count as one option."""
    unset = {name for name, value in vars(config).items() if value is None}
    if not {"steps", "epochs"} <= unset:
        unset -= {"steps", "epochs"}
    return replace(config, **{name: value for name, value in defaults.items() if name in unset})
