"""From a prompt in any form to the token ids that the target is given."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.data.prompt import Prompt
from jspec.data.prompts import as_prompt
from jspec.models.origin import Origin
from jspec.models.tokenizer import Message

PromptLike = str | Sequence[Message] | Sequence[int] | Prompt | Mapping[str, Any]
MAX_PROMPT_IDS = 2**24
_FORMS = "A prompt is a string, a list of {role, content} messages, a list of token ids, a Prompt or a row of a file."


def encode(origin: Origin, prompt: PromptLike, replies: Sequence[str | Message] = ()) -> list[int]:
    """Of a `Prompt`, or a row of a file, this is the turn that follows `replies`."""
    if isinstance(prompt, Prompt | Mapping):
        prompt = as_prompt(prompt)
        if prompt.prompt_ids and not replies:
            return encode(origin, prompt.prompt_ids)
        tokenizer = origin.require_tokenizer("text")
        return tokenizer.encode(tokenizer.format_quietly(prompt.messages(replies), True, prompt.template_options))
    try:
        items: Any = prompt if isinstance(prompt, str) else _items_of(prompt)
        if isinstance(items, str) or (items and all(isinstance(item, Mapping) for item in items)):
            return origin.require_tokenizer("text").encode_chat(items)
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
