"""What one request asks for."""

import math
from dataclasses import dataclass, replace

from jspec.common.errors import require

MAX_END_TOKENS = 8


@dataclass(frozen=True)
class Settings:
    """Sampling and stopping. Each request may have its own, and none of it causes a compilation."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """Sample from the k likeliest tokens. 0 is off."""
    top_p: float = 1.0
    """Sample from the fewest tokens whose probabilities reach p. 1 is off."""
    repetition_penalty: float = 1.0
    """Penalise tokens of the prompt and the output so far. 1 is off."""
    seed: int = 0
    """With a sample's id and turn, this fixes its random numbers."""
    max_new_tokens: int = 128
    """The most tokens to generate for one turn."""
    stop: tuple[str, ...] = ()
    """End when the text contains this string."""
    end_tokens: tuple[int, ...] | None = None
    """Token ids that end the text, in place of the model's own."""
    logprobs: bool = False
    """Record the target's log-probability of each token, before penalty and temperature."""
    truncate: bool = False
    """Cut the middle out of a prompt that leaves too little room for its output, and do not refuse it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        require(0 <= self.temperature < math.inf, f"temperature must be 0 or more, not {self.temperature}.")
        require(0 <= self.top_k < 2**31, f"top_k must be 0 (off) or more, not {self.top_k}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(
            0 < self.repetition_penalty < math.inf,
            f"repetition_penalty must be above 0, not {self.repetition_penalty}.",
        )
        require(self.max_new_tokens >= 1, f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        require(all(self.stop), "stop cannot be an empty string.")
        require(len(self.end_tokens or ()) <= MAX_END_TOKENS, f"end_tokens takes at most {MAX_END_TOKENS} ids.")

    def ending_with(self, model_end_tokens: tuple[int, ...]) -> "Settings":
        """These settings, with `model_end_tokens` unless they name their own."""
        return self if self.end_tokens is not None else replace(self, end_tokens=model_end_tokens)
