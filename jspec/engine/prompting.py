"""From what a caller submits to token ids that can be decoded."""

import itertools
import operator
from collections.abc import Sequence

from jspec.common.console import warn
from jspec.common.errors import JspecError
from jspec.core.protocols import Target
from jspec.core.sequences import check_prompt
from jspec.core.settings import Settings
from jspec.models.tokenizer import Message, Options

PromptLike = str | Sequence[Message] | Sequence[int]  # A user message, a conversation, or token ids.


def encode(target: Target, prompt: PromptLike, options: Options = None) -> list[int]:
    try:
        if isinstance(prompt, str) or any(isinstance(item, dict) for item in prompt):
            return target.origin.require_tokenizer("text").encode_chat(prompt, options)  # type: ignore[arg-type]
        return [operator.index(token) for token in prompt]  # type: ignore[arg-type]
    except (TypeError, KeyError):
        raise JspecError("A prompt is a string, a list of {role, content} messages, or a list of token ids.") from None


def check_request(target: Target, ids: Sequence[int], settings: Settings, max_length: int, name: str) -> None:
    check_prompt(ids, settings, target.vocab_size, max_length, name)
    if settings.stop:
        hidden = target.origin.require_tokenizer("a stop string").special_tokens
        for stop, token in itertools.product(settings.stop, hidden):
            if token in stop and hidden[token] not in (settings.end_tokens or target.end_tokens):
                advice = f"To stop at it, add {hidden[token]} to end_tokens."
                warn(
                    f"The stop string {stop!r} has the special token {token!r}, which text never shows. {advice}",
                    once=True,
                )
