"""How a corpus's samples are written."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jspec.common.errors import require
from jspec.core.settings import Settings
from jspec.data.prompt import sample_count
from jspec.models.checkpoint import Checkpoint
from jspec.models.target import Target
from jspec.models.weights import named_variables

SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "stop", "end_tokens")
LENGTHS = ("max_new_tokens", "max_length")

# The default longest reply, and the room that a sample has beside it.
_SMALL, _LARGE = (192, 832), (1024, 3072)
_LARGE_FROM = 10**9  # Parameters. A smaller target usually writes on a CPU, where more prompts beat longer replies.
_REASONING_LENGTH, _KEPT_LENGTH = 8192, 4096


@dataclass(frozen=True)
class CorpusConfig:
    """How `build_corpus` writes samples."""

    max_new_tokens: int | None = None
    """The longest reply that the target writes. By default only max_length bounds a reasoning model's. Other targets
    get 1,024, or 192 if they have under a billion parameters."""
    max_length: int | None = None
    """The longest sample. A reply that passes it is cut, and a document is split. The default leaves room for the
    reply and a prompt: 8,192 for a reasoning model, else 4,096, or 1,024 for a small target's own replies."""
    temperature: float = 0.0
    """For the replies. User turns are always sampled at 1."""
    own_prompts: float = 0.0
    """With a prompt file, the share of samples whose user turn the target writes."""
    keep_replies: bool = False
    """Use the replies in the prompt file where there are some, in place of the target's."""
    seed: int = 0
    """For the order of the prompts, and for sampling."""
    top_k: int = 0
    """Sample replies from the k likeliest tokens. 0 is off."""
    top_p: float = 1.0
    """Sample replies from the fewest tokens whose probabilities reach p. 1 is off."""
    repetition_penalty: float = 1.0
    """Penalise tokens of the prompt and the reply so far. 1 is off."""
    stop: tuple[str, ...] = ()
    """End a reply when its text contains this string."""
    end_tokens: tuple[int, ...] | None = None
    """Token ids that end a reply, in place of the model's own."""
    loop_filter: bool = True
    """Cut a reply that the target writes where it begins to loop. Kept replies are never cut for that."""
    samples: int | None = None
    """Write this many samples for each prompt, which needs a temperature. A row whose replies are kept gives one."""

    def __post_init__(self) -> None:
        require(0 <= self.own_prompts < 1, f"own_prompts must be at least 0 and below 1, not {self.own_prompts}.")
        require(
            self.max_length is None or self.max_length >= 2, f"max_length must be at least 2, not {self.max_length}."
        )
        require(self.seed >= 0, f"seed must be 0 or more, not {self.seed}.")
        object.__setattr__(self, "stop", self.settings().stop)
        require(
            sample_count(self.samples) == 1 or (self.temperature > 0 and self.top_k != 1),
            f"Greedy replies are all alike, so samples {self.samples} would fill the corpus with copies. Set a "
            "temperature above 0 and a top_k other than 1, or leave samples out.",
        )

    def for_target(self, target: Target) -> "CorpusConfig":
        """This config, with the lengths that are unset chosen for `target`."""
        tokenizer = target.origin.tokenizer
        reasons = bool(tokenizer and tokenizer.reasoning and tokenizer.thinking is not False)
        size = sum(math.prod(variable.shape) for variable in named_variables(_with_all_shapes(target)).values())
        reply, room = _LARGE if reasons or size >= _LARGE_FROM else _SMALL
        least = max(_REASONING_LENGTH if reasons else reply + room, _KEPT_LENGTH if self.keep_replies else 0)
        length = self.max_length or max(least, (self.max_new_tokens or 0) + room)
        return replace(self, max_new_tokens=self.max_new_tokens or (length if reasons else reply), max_length=length)

    def settings(self) -> Settings:
        """What replies are sampled with."""
        values = {name: getattr(self, name) for name in SAMPLING}
        return Settings(seed=self.seed, **{name: value for name, value in values.items() if value is not None})


def _with_all_shapes(target: Target) -> Any:
    """A model whose layers have their sizes, with no need to load them."""
    return target.shapes if isinstance(target, Checkpoint) else target
