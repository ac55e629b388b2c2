"""Find what a chat template drops from a conversation without saying so.

Searching for a message's own words would not do: a template may escape them, or have the same words itself. So the
conversation is formatted once more, with a unique marker in place of each part.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jspec.models.tokenizer import TEXT_OF, Message, Tokenizer, Variables
from jspec.storage.identity import without


class Omission(NamedTuple):
    cause: str
    is_needed: bool = False  # Whether the reply makes no sense without it, such as the tool that it calls.

    @property
    def counted_as(self) -> str:
        return f"rows where {self.cause}"


def omissions(tokenizer: Tokenizer, messages: Sequence[Message], variables: Variables, text: str) -> list[Omission]:
    """What is wrong with `text`, the prompt for the reply that follows `messages`."""
    missing, shown = missing_parts(tokenizer, messages, variables), list(tokenizer.with_system(messages))
    first_and_last = shown[:1] + shown[1:][-1:]  # The others were checked in earlier turns.
    changes = tokenizer.changes(first_and_last, without(variables or {}, "tools"), text)
    # A message that is left out does not also count as changed.
    return [
        *missing,
        *(Omission(one) for one in changes if Omission(one.replace("changes", "leaves out")) not in missing),
    ]


def missing_parts(tokenizer: Tokenizer, messages: Sequence[Message], variables: Variables) -> tuple[Omission, ...]:
    """If the last message is a reply, only its own parts are looked for."""
    parts: list[Omission | None] = []

    def marker(part: Omission | None) -> str:
        parts.append(part)
        return _marker(len(parts) - 1)

    messages, variables = tokenizer.with_system(messages), dict(variables or {})
    ends_in_reply = messages[-1]["role"] == "assistant"
    last_question = max((place for place, one in enumerate(messages) if one["role"] == "user"), default=0)
    outline = []
    for place, message in enumerate(messages):
        is_sought, is_current = not ends_in_reply or place == len(messages) - 1, place > last_question
        role, marked = message["role"], dict(message)
        if role == "tool":
            text_part = _no_form("a tool's result") if is_current else _left_out("an earlier tool's result")
        else:
            text_part = _left_out(TEXT_OF[role])
        if message["content"].strip():
            marked["content"] = marker(text_part if is_sought else None)
        if "reasoning_content" in message:  # Templates drop earlier reasoning on purpose.
            marked["reasoning_content"] = marker(None)
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for number, call in enumerate(message["tool_calls"]):
                calls = "several tool calls in one reply" if number else "tool calls"
                part = (_no_form(calls) if is_current else _left_out("an earlier tool call")) if is_sought else None
                arguments = {"argument": marker(part)} if call["function"]["arguments"] else {}
                marked["tool_calls"].append(call | {"function": {"name": marker(part), "arguments": arguments}})
        outline.append(marked)
    if variables.get("tools"):
        part = None if ends_in_reply else _no_form("tool definitions")
        variables["tools"] = [_renamed(tool, marker(part)) for tool in variables["tools"]]
    text = _formatted(tokenizer, json.dumps([outline, not ends_in_reply, variables], default=str))
    return tuple(dict.fromkeys(part for number, part in enumerate(parts) if part and _marker(number) not in text))


@functools.lru_cache(maxsize=256)
def _formatted(tokenizer: Tokenizer, outline: str) -> str:
    """Most rows of a data set have one of a few outlines."""
    messages, reply, variables = json.loads(outline)
    return tokenizer.render(messages, reply, variables)


def _renamed(tool: dict[str, Any], name: str) -> dict[str, Any]:
    return {**tool, "function": {**tool["function"], "name": name}} if "function" in tool else {**tool, "name": name}


def _marker(number: int) -> str:
    return f"part{number}goeshere"


def _left_out(what: str) -> Omission:
    return Omission(f"the chat template leaves out {what}")


def _no_form(what: str) -> Omission:
    return Omission(f"the chat template has no form for {what}", is_needed=True)
