"""How a corpus's samples are written."""

from dataclasses import dataclass

from jspec.common.errors import require
from jspec.core.settings import Settings

SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "stop", "end_tokens")


@dataclass(frozen=True)
class CorpusConfig:
    """How `build_corpus` writes samples."""

    max_new_tokens: int = 192
    """The longest reply that the target writes."""
    max_length: int = 1024
    """The longest sample. A reply that passes it is cut, and a document is split."""
    temperature: float = 0.0
    """For the replies. User turns are always sampled at 1."""
    own_prompts: float = 0.0
    """With a prompt file, the share of samples whose user turn the target writes."""
    keep_replies: bool = False
    """Use the answers in the prompt file where there are some, in place of the target's."""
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

    def __post_init__(self) -> None:
        require(0 <= self.own_prompts < 1, f"own_prompts must be at least 0 and below 1, not {self.own_prompts}.")
        require(self.max_length >= 2, f"max_length must be at least 2, not {self.max_length}.")
        require(self.seed >= 0, f"seed must be 0 or more, not {self.seed}.")
        object.__setattr__(self, "stop", self.settings().stop)

    def settings(self) -> Settings:
        """What replies are sampled with."""
        return Settings(seed=self.seed, **{name: getattr(self, name) for name in SAMPLING})
