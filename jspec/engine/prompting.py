"""From what a caller submits to token ids that can be decoded."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.core.protocols import Target
from jspec.core.sequences import check_prompt
from jspec.core.settings import Settings
from jspec.models.tokenizer import Message, Options

PromptLike = str | Sequence[Message] | Sequence[int]  # A user message, a conversation, or token ids.
MAX_PROMPT_IDS = 2**24
_FORMS = "A prompt is a string, a list of {role, content} messages, or a list of token ids."


def encode(target: Target, prompt: PromptLike, options: Options = None) -> list[int]:
    try:
        items: Any = prompt if isinstance(prompt, str) else _items_of(prompt)
        if isinstance(items, str) or (items and all(isinstance(item, Mapping) for item in items)):
            return target.origin.require_tokenizer("text").encode_chat(items, options)
        require(bool not in set(map(type, items)), _FORMS)
        return list(map(operator.index, items))
    except (TypeError, KeyError):
        raise JspecError(_FORMS) from None


def _items_of(prompt: Any) -> Sequence[Any]:
    require(len(prompt) <= MAX_PROMPT_IDS, f"A prompt has at most {MAX_PROMPT_IDS:,} ids, not {len(prompt):,}.")
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    # Bytes would pass for ids, and a set has no order.
    require(isinstance(items, Sequence) and not isinstance(prompt, bytes | bytearray | memoryview), _FORMS)
    return items


def check_request(target: Target, ids: Sequence[int], settings: Settings, max_length: int, name: str) -> None:
    check_prompt(ids, settings, target.vocab_size, max_length, name)
    if settings.stop:
        target.origin.require_tokenizer("a stop string")
