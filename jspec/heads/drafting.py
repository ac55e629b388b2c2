"""From a head's name to the drafter that runs it."""

import inspect
from dataclasses import dataclass

from jspec.common.errors import JspecError, require
from jspec.core.protocols import Drafter
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.ngram import NgramConfig, NgramDrafter
from jspec.heads.files import load_head
from jspec.heads.head import Head
from jspec.heads.shipped import head_for
from jspec.models.model import Model


@dataclass(frozen=True)
class HeadConfig:
    draft: str | None = None
    """The head: a folder or a Hugging Face name. The default is the one that ships for the target."""
    arch: str | None = None
    """The architecture of a user's own head, as module:attr."""
    min_confidence: float | None = None
    """Draft no further level once every new path is less likely than this."""


@dataclass(frozen=True)
class HeadNgramConfig(NgramConfig, HeadConfig):
    pass


def drafter_of(head: Head, min_confidence: float | None = None) -> Drafter:
    if min_confidence is None:
        return head.drafter()
    takes_it = "min_confidence" in inspect.signature(head.drafter).parameters
    require(takes_it, f"The head {type(head).__name__} has no min_confidence. Leave it out.")
    return head.drafter(min_confidence=min_confidence)


def load_head_drafter(config: HeadConfig, target: Model) -> Drafter:
    draft = head_for(target) if config.draft is None else config.draft
    if draft is None:
        raise JspecError(f"No head ships for {target.origin.name}. Name one with --draft, or train one: jspec train.")
    return drafter_of(load_head(draft, target, arch=config.arch), config.min_confidence)


def load_head_and_ngram(config: HeadNgramConfig, target: Model) -> MergedDrafter:
    return MergedDrafter(load_head_drafter(config, target), NgramDrafter(config, target))
