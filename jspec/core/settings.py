"""What one request asks for."""

import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from jspec.common.errors import JspecError, require

MAX_END_TOKENS = 8
_TINY, _HUGE = 1e-30, 1e30  # Sampling is in float32, where factors beyond these give zeros and infinities.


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
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, _plain(getattr(self, name))))

    def ending_with(self, model_end_tokens: tuple[int, ...]) -> "Settings":
        """These settings, with `model_end_tokens` unless they name their own."""
        return self if self.end_tokens is not None else replace(self, end_tokens=model_end_tokens)


def whole_number(name: str, value: Any) -> int:
    """`value` as Python's `int`, or a `JspecError`."""
    value = _plain(value)
    if type(value) is bool or not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
        raise _refusal(name, "a whole number", value)
    return int(value)


def _plain(value: Any) -> Any:
    """Python's own number or list, for one of NumPy, JAX or PyTorch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _refusal(name: str, expected: str, value: Any) -> JspecError:
    return JspecError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def _number(name: str, value: Any) -> float:
    if type(value) is bool or not isinstance(value, int | float):
        raise _refusal(name, "a number", value)
    return value


_Check = Callable[[str, Any], Any]  # From a field's name and value to the value to keep.


def _within(kind: _Check, lowest: float, highest: float, in_words: str) -> _Check:
    def check(name: str, value: Any) -> Any:
        if not lowest <= (value := kind(name, value)) <= highest:
            raise _refusal(name, in_words, value)
        return value

    return check


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise _refusal(name, "True or False", value)
    return bool(value)


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(stop, str) for stop in stops):
        raise _refusal(name, "a string or a list of strings", value)
    require(all(stops), "stop cannot be an empty string.")
    require(not re.search("[\ud800-\udfff]", "".join(stops)), "stop has half of a character. Check its encoding.")
    return stops


def _end_tokens(name: str, value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes):
        raise _refusal(name, "token ids (give text as stop)", value)
    ids = tuple(value) if isinstance(value, Iterable) else (value,)
    require(len(ids) <= MAX_END_TOKENS, f"end_tokens takes at most {MAX_END_TOKENS} ids.")
    return tuple(whole_number("Each of end_tokens", id) for id in ids)


_CHECKS: dict[str, _Check] = {
    "temperature": _within(_number, 0, _HUGE, "0 or more, up to 1e30"),
    "top_k": _within(whole_number, 0, 2**31 - 1, "0 (off) or more, below 2**31"),
    "top_p": _within(_number, _TINY, 1, "above 0 and at most 1"),
    "repetition_penalty": _within(_number, _TINY, _HUGE, "above 0, from 1e-30 to 1e30"),
    "seed": _within(whole_number, -(2**512), 2**512, "a whole number of at most 512 bits"),
    "max_new_tokens": _within(whole_number, 1, float("inf"), "at least 1"),
    "stop": _stop_strings,
    "end_tokens": _end_tokens,
    "logprobs": _flag,
    "truncate": _flag,
}
