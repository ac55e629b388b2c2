"""How a head is trained."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import optax

from jspec.common.console import warn
from jspec.common.errors import require
from jspec.devices.kernels import KernelName, resolve_kernel
from jspec.models.model import Model
from pallas_kernels.back_ends import Kernel

_LEARNING_RATES = {"adamw": 1.5e-3, "muon": 1e-2}


@dataclass(frozen=True)
class TrainConfig:
    """How `train` trains a head."""

    arch: str = "eagle3"
    """eagle3, eagle1, or your own as path/file.py:Class or module:Class. Its own options are --arch.NAME.
    In Python, it can also be the class itself."""
    arch_options: dict[str, Any] = field(default_factory=dict)
    """The fields of the architecture's config."""
    init: str | None = None
    """Start from this head, or from 'shipped' for the one that ships, and keep its architecture and vocabulary."""
    steps: int = 1000
    """Optimiser steps."""
    batch_tokens: int = 2048
    """Tokens per step, prompts included, rounded to whole packed rows."""
    accumulate: int = 1
    """Split each step's rows into this many passes, to save memory."""
    row_length: int | None = None
    """Tokens per packed row; longer samples are cut. The default fits the longest sample, up to 2048."""
    unroll: int = 3
    """Steps of training-time test. 1 turns it off."""
    unroll_decay: float = 0.8
    """Unroll step s has the weight decay ** s."""
    draft_vocab: int = 8192
    """The head drafts only this many of the corpus's most frequent tokens."""
    sampled_vocab: int | None = None
    """Compute each step's loss over only this many draft tokens: the batch's own, and others by their frequency."""
    loss: str | None = None
    """cross_entropy, sharpened, eagle1, regression, acceptance, or module:attr. The default is the architecture's."""
    input_noise: float | None = None
    """Add uniform noise of up to this size to the features. The default is the architecture's."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimiser."""
    learning_rate: float | None = None
    """The peak rate. The default is 1.5e-3 for adamw and 1e-2 for muon."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    features: Literal["auto", "compute", "cache"] = "auto"
    """Run the target in every step, or once into a cache on disk. auto caches on a CPU, if rows recur."""
    feature_folder: str | None = None
    """Keep cached features here, for other runs to share. By default they are deleted when training ends."""
    remat: bool | None = None
    """Recompute activations in the backward pass, to save memory. The default is on, except on a CPU."""
    kernel: KernelName = "auto"
    """auto is xla on a CPU. On a GPU it is the first of mosaic, pallas and xla that suits it and passes a check."""
    validation_samples: int = 0
    """Hold out this many samples, and measure acceptance on them with the real decoder."""
    validate_every: int = 200
    """Steps between measurements of held-out acceptance."""
    checkpoint_every: int = 200
    """Steps between checkpoints."""
    tensorboard: bool = False
    """Also write metrics for TensorBoard, which needs the tensorboard extra."""
    seed: int = 0
    """For the first weights, the order of rows and the noise."""

    def __post_init__(self) -> None:
        arch: Any = self.arch
        if not isinstance(arch, str):  # It is stored by name.
            require(
                "." not in getattr(arch, "__qualname__", "."), "arch must be a name, or a class at the top of its file."
            )
            object.__setattr__(self, "arch", f"{arch.__module__}:{arch.__qualname__}")
        for name in ("batch_tokens", "accumulate", "unroll", "draft_vocab", "validate_every", "checkpoint_every"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("steps", "validation_samples", "weight_decay", "input_noise", "unroll_decay", "seed"):
            require((getattr(self, name) or 0) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}.")
        require(self.sampled_vocab is None or self.sampled_vocab >= 2, "sampled_vocab must be at least 2.")
        require(self.learning_rate is None or self.learning_rate > 0, "learning_rate must be above 0.")
        require(self.row_length is None or self.row_length > self.unroll + 1, "row_length must exceed unroll + 1.")
        require(self.optimizer in _LEARNING_RATES, f"optimizer must be adamw or muon, not {self.optimizer!r}.")
        require(self.features in ("auto", "compute", "cache"), "features must be auto, compute or cache.")

    def warn_of_idle_options(self, vocabulary_size: int, warm_start: bool) -> None:
        """Warn of options that have no effect with this `vocabulary_size`, or in a `warm_start`."""
        reasons = {
            "validate_every": not self.validation_samples and "without validation_samples",
            "unroll_decay": self.unroll == 1 and "with unroll 1",
            "draft_vocab": warm_start and "in a warm start, which keeps the head's own vocabulary",
            "sampled_vocab": (self.sampled_vocab or 0) >= vocabulary_size and "unless it is below the draft vocabulary",
            "feature_folder": self.features == "compute" and "when features are computed",
        }
        for name, reason in reasons.items():
            if reason and getattr(self, name) != getattr(TrainConfig, name):
                warn(f"{name} has no effect {reason}.")

    def kernel_for(self, target: Model) -> Kernel:
        """The back end that `kernel` means for `target` on this device."""
        return resolve_kernel(self.kernel, target, training=True)

    def schedule(self) -> Callable[[Any], Any]:
        """A warm-up over the first twentieth of the steps, then a cosine down to a twentieth of the peak."""
        peak = self.learning_rate or _LEARNING_RATES[self.optimizer]
        warm_up = max(1, self.steps // 20)
        return optax.warmup_cosine_decay_schedule(peak / 20, peak, warm_up, max(self.steps, warm_up + 1), peak / 20)

    def build_optimizer(self) -> optax.GradientTransformation:
        """The optax optimiser, with gradients clipped to a norm of 1."""
        if self.optimizer == "muon":
            update = optax.contrib.muon(self.schedule(), weight_decay=self.weight_decay)
        else:
            update = optax.adamw(self.schedule(), b2=0.95, weight_decay=self.weight_decay)
        return optax.chain(optax.clip_by_global_norm(1.0), update)
