"""From a head's name to the drafter that runs it."""

import inspect
from dataclasses import dataclass

from jspec.common.errors import JspecError, require
from jspec.core.protocols import Drafter
from jspec.heads.files import load_head
from jspec.heads.head import Head
from jspec.heads.shipped import head_for
from jspec.models.model import Model

# The names of the drafters that run a head, each with the architecture that stands in for it in the audit.
HEAD_DRAFTERS = {"head": "eagle3", "eagle": "eagle3", "dflash": "dflash", "dspark": "dspark"}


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


def drafter_of(head: Head, config: HeadConfig) -> Drafter:
    given = {
        name: value
        for name in ("min_confidence", "confidence_threshold")
        if (value := getattr(config, name)) is not None
    }
    for name in given.keys() - inspect.signature(head.drafter).parameters.keys():
        raise JspecError(f"The head {type(head).__name__} has no {name}. Leave it out.")
    return head.drafter(**given)


@dataclass(frozen=True)
class HeadLoader:
    """Builds the drafter of a stored head. Under any name but "head", the head must be of that kind."""

    name: str

    def load(self, config: HeadConfig, target: Model) -> Drafter:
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
