"""A conversation in ShareGPT's or OpenAI's form, checked, and put in the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jspec.common.console import warn
from jspec.data.tally import BadRow
from jspec.models.text_limits import TOO_DEEP, is_too_deep
from jspec.models.tokenizer import Message, assistant

_ROLES = {
    name: role
    for role, names in {
        "system": ("system", "developer"),
        "user": ("user", "human"),
        "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"),
        "tool": ("tool", "function", "observation", "ipython", "function_response"),
    }.items()
    for name in names
}
_MAY_FOLLOW = {
    None: ("system", "user"),
    "system": ("user",),
    "user": ("assistant",),
    "assistant": ("user", "tool"),
    "tool": ("tool", "assistant"),
}
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # How a turn begins that SPEED-Bench may not publish.


def lowered(row: Any, what: str) -> dict[str, Any]:
    """An object's entries that are not null, with their keys in lower case."""
    if not isinstance(row, dict) and not isinstance(row, Mapping):  # The first test is much faster.
        raise BadRow(f"{what} must be a JSON object", f"not {row!r:.40}")
    found: dict[str, Any] = {}
    for key, value in row.items():
        if value is not None:
            name = str(key).strip().lower()
            if found.setdefault(name, value) is not value and found[name] != value:
                raise BadRow("a key appears twice, in different case", repr(name))
    return found


def text_of(value: Any, what: str, may_be_empty: bool = False) -> str:
    if isinstance(value, list):  # OpenAI's content parts.
        parts = [lowered(part, f"each part of {what}") for part in value]
        if not all(isinstance(part.get("text"), str) for part in parts):
            raise BadRow("a message has a part that is not text, such as an image", what)
        value = "".join(part["text"] for part in parts)
    if not isinstance(value, str | None):
        raise BadRow("a message is not text", f"{what} is {value!r:.40}")
    if not (may_be_empty or (value and not value.isspace())):
        raise BadRow("a message is empty", what)
    if value and value.lstrip().startswith(_PLACEHOLDER):
        raise BadRow(
            "a turn is still a placeholder of SPEED-Bench",
            "to fill it, run examples/specdec_bench/prepare_data.py of NVIDIA/Model-Optimizer, or NeMo's "
            "speed-bench/prepare.py, and give what that wrote as speed-bench:DIR",
        )
    check_characters(value or "", what)
    return value or ""


class TooDeep(BadRow):
    def __init__(self) -> None:
        super().__init__(f"this row {TOO_DEEP}")


def decoded(value: Any, what: str) -> Any:
    """Tables often hold a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except RecursionError:
        raise TooDeep from None
    except ValueError:
        raise BadRow(f"{what} is text, but not JSON", f"{value!r:.40}") from None
    if is_too_deep(value):
        raise TooDeep
    return value


def read_messages(items: list[Any], key: str) -> list[Message]:
    """A conversation ends at an empty turn after a tool's result, as logs of agents often have. It is kept as an empty
    reply, since the calls before it are sound.
    """
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        before, what = messages[-1]["role"] if messages else None, f"entry {number} of {key}"
        message = _message(lowered(item, f"each entry of {key}"), what, may_be_empty=before == "tool")
        role = message["role"]
        if before == "tool" and role in ("user", "assistant") and is_empty(message):
            return [*messages, assistant("")]
        if role not in _MAY_FOLLOW[before]:
            raise BadRow(_disorder(before, role), what)
        if role != "system" or message["content"].strip():
            messages.append(message)
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("there is no user message", key)
    return messages


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


def _disorder(before: str | None, role: str) -> str:
    if before in (None, "system") and role != "system":
        return f"the conversation starts with the role {role!r}"
    return f"two {role} turns are in a row" if before == role else f"the role {role!r} follows {before!r}"


def _message(fields: dict[str, Any], what: str, may_be_empty: bool) -> Message:
    named = str(fields.get("role", fields.get("from", "user"))).strip().lower()
    if named not in _ROLES:
        raise BadRow("a role is unknown", f"{named!r:.40} in {what}")
    role, content = _ROLES[named], fields.get("content", fields.get("value"))
    extras: dict[str, Any] = {}
    if role == "tool":
        extras = {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
        content = json.dumps(content, ensure_ascii=False) if isinstance(content, Mapping) else content
    elif role == "assistant":
        calls = fields.get("tool_calls") or fields.get("function_call")
        if named == "function_call":  # LLaMA-Factory's ShareGPT.
            calls, content = content, ""
        if calls and (calls := decoded(calls, "a tool call")):
            extras["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
        if isinstance(reasoning, str) and reasoning.strip():
            extras["reasoning_content"] = text_of(reasoning, what)
    may_be_empty = may_be_empty or role in ("system", "tool") or "tool_calls" in extras
    return {"role": role, "content": text_of(content, what, may_be_empty)} | extras


def _call(call: Any) -> dict[str, Any]:
    """OpenAI gives the arguments as JSON text, and templates want an object."""
    fields = lowered(call, "each tool call")
    function = lowered(fields.get("function", fields), "each tool call")
    if not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    arguments = decoded(function.get("arguments") or {}, "a tool call's arguments")
    id = {"id": fields["id"]} if "id" in fields else {}
    return id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def for_openai(message: Message) -> Message:
    """A message as OpenAI's API takes it."""
    calls = [
        {"id": f"call_{number}"}
        | call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for number, call in enumerate(message.get("tool_calls", ()))
    ]
    return {**message, "tool_calls": calls} if calls else message


def read_tools(value: Any) -> list[Any]:
    """A column of this name may hold something else, which is ignored with a warning."""
    try:
        tools = decoded(value, "tools")
    except TooDeep:
        raise
    except BadRow:
        tools = None
    if isinstance(tools, list) and all(
        isinstance(one, Mapping) and isinstance(one.get("function", one), Mapping) for one in tools
    ):
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    warn("A row's tools are not a list of definitions, so they are ignored.", once=True)
    return []


def check_characters(text: str, what: str) -> None:
    if not text.isascii() and _HALF_A_CHARACTER.search(text):
        raise BadRow("a message holds half of a surrogate pair", what)
