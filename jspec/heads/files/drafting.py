"""From a head's name to the drafter that runs it."""

import inspect
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.cache.paging import caches_in
from jspec.cache.spec import StateSpec
from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.core.protocols import Drafter
from jspec.heads.files import load_head
from jspec.heads.head import Fixed, Head
from jspec.heads.mtp import MtpConfig, load_own_mtp
from jspec.heads.shipped import head_for
from jspec.models.mtp_layout import Convention
from jspec.models.outline import Outline

# The names of the drafters that run a head, each with the architecture that the audit builds for it.
HEAD_DRAFTERS = {"head": "eagle3", "eagle": "eagle3"} | {
    name: name for name in ("dflash", "dflash2", "dspark", "mtp", "assistant")
}


@dataclass(frozen=True)
class HeadConfig:
    draft: str | None = None
    """The head: a folder or a Hugging Face name. The default is the one that ships for the target."""
    arch: str | None = None
    """The architecture of a user's own head, as module:attr."""
    min_confidence: float | None = None
    """Draft no further level once every new path is less likely than this."""
    confidence_threshold: float | None = None
    """For DSpark: give a node no children if the confidence head rates them below this."""
    draft_vocab: int | None = None
    """Draft only this many of the head's tokens, which makes each level cheaper. The lowest ids stay, since tokenizers
    give those to common tokens."""
    window: int | None = None
    """Attend to only the latest so many tokens, which helps at contexts longer than the head was trained on. The
    target still sees them all. 0 is no limit. The default is the head's own: 2048 for the one that ships."""
    keep_first: int | None = None
    """With a window, attend to the first so many tokens too."""

    def __post_init__(self) -> None:
        require(self.draft_vocab is None or self.draft_vocab >= 1, "draft_vocab must be at least 1.")
        require(min(self.window or 0, self.keep_first or 0) >= 0, "window and keep_first must be at least 0.")
        require(self.window or not self.keep_first, "keep_first needs a window. Give one with --drafter.window.")


def drafter_of(head: Head, config: HeadConfig) -> Drafter:
    if config.draft_vocab is not None and config.draft_vocab < len(ids := head.token_ids()):
        # As in FR-Spec (Zhao et al., 2025, arXiv:2502.14856).
        columns = np.argsort(ids)[: config.draft_vocab]
        head.narrow(jnp.asarray(columns))
        head.vocabulary = nnx.data(Fixed(ids[columns]))
    given = {
        name: value
        for name in ("min_confidence", "confidence_threshold")
        if (value := getattr(config, name)) is not None
    }
    for name in given.keys() - inspect.signature(head.drafter).parameters.keys():
        raise JspecError(f"The head {type(head).__name__} has no {name}. Leave it out.")
    if not config.window:
        return (head if config.window is None else head.within(0)).drafter(**given)
    drafter = head.within(config.window, config.keep_first or 0).drafter(**given)
    require(
        drafter.reads_layers or any(cache.windows for cache in caches_in(_shapes_of_state(drafter))),
        f"window has no effect on {type(head).__name__}, whose drafter does not use its `empty_cache`. Leave it out.",
    )
    return drafter


def _shapes_of_state(drafter: Drafter) -> Any:
    return jax.eval_shape(lambda: drafter.init(StateSpec(1, 1)))


def _require_model(target: object) -> None:
    require(
        isinstance(target, Outline),
        f"A head reads the embedding and layers of a jspec.Model, and {type(target).__name__} is not one. Subclass "
        "jspec.Model, or use the drafter 'ngram' or 'model'.",
    )


@dataclass(frozen=True)
class HeadLoader:
    """Builds the drafter of a stored head. Under any name but "head", the head must be of that kind."""

    name: str

    def load(self, config: HeadConfig, target: Outline) -> Drafter:
        _require_model(target)
        may_ship = self.name in ("head", "eagle")
        draft = head_for(target) if config.draft is None and may_ship else config.draft
        if draft is None:
            kind = "head" if may_ship else f"{self.name} head"
            raise JspecError(
                f"No {kind} ships for {target.origin.name}. Name one with --draft, or train one: jspec train."
            )
        head = load_head(draft, target, arch=config.arch)
        require(
            "head" in (self.name, head.drafter_name) or self.name == head.drafter_name,
            f"{draft} is a head for the drafter {head.drafter_name!r}, not {self.name!r}. Leave --drafter out.",
        )
        return drafter_of(head, config)


@dataclass(frozen=True)
class MtpDrafterConfig(HeadConfig):
    draft: str | None = None
    """A fine-tuned copy: a folder or a Hugging Face name. The default, or 'own', is the target's own MTP layer."""
    convention: Convention | None = None
    """The server to follow where they differ. For MiMo, vllm reads the target's state before its final norm. For
    GLM and DeepSeek, it puts 0 in place of the first embedding. The default is sglang, or what the copy was trained
    with."""


def load_mtp_drafter(config: MtpDrafterConfig, target: Outline) -> Drafter:
    _require_model(target)
    asked = MtpConfig(config.convention or MtpConfig.convention)
    if config.convention and not (target.mtp and target.mtp.servers_differ):
        warn(f"convention has no effect, since the servers do not differ about {target.origin.name}.")
    if config.draft in (None, "own"):
        require(config.arch is None, "arch is for a head of your own, which --draft names.")
        return drafter_of(load_own_mtp(asked, target), config)
    drafter: Any = HeadLoader("mtp").load(config, target)
    stored = drafter.head.config.convention
    require(
        config.convention in (None, stored),
        f"{config.draft} follows the convention {stored!r}. To change that, set mtp_convention in an export's config.",
    )
    return drafter
