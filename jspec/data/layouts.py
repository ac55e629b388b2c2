"""From a row, with whatever column names its data set uses, to a `Prompt`."""

from dataclasses import replace
from typing import Any

from jspec.data.messages import decoded, lowered, read_messages, read_tools, text_of
from jspec.data.prompt import Prompt
from jspec.data.tally import BadRow
from jspec.models.tokenizer import Message, assistant, user

_PROMPT_KEYS = ("turns", "messages", "conversations", "instruction", "prompt", "question")
_RARER_KEYS = ("conversation", "problem", "data", "text")  # Looked at only in a row that has none of the others.
_CHAT_KEYS = ("messages", "conversations", "conversation")
_REPLY_KEYS = ("completion", "response", "output", "solution", "canonical_solution", "code", "answer")
COLUMNS = (*_PROMPT_KEYS, *_RARER_KEYS, "prompt_ids", "input_ids")
LIST_COLUMNS = ("turns", "data", "prompt_ids", "input_ids", "loss_mask", "labels", "attention_mask", "test_list")
_IGNORED_LABEL = -100


def prompt_from(row: Any, index: int, column: str | None = None) -> Prompt:
    """`index` is the id of a row that has none. `column` says where its prompt or conversation is."""
    fields = {column or "prompt": row} if isinstance(row, str) else lowered(row, "a row")
    id = fields.get("question_id", fields.get("id", index))
    id = int(id) if isinstance(id, float) and id.is_integer() else id
    if type(id) not in (int, str):
        raise BadRow("the id must be a whole number or a string", f"not {id!r:.40}")
    category = None if "category" not in fields else str(fields["category"])
    ids = _token_ids(fields, "prompt_ids") if "prompt_ids" in fields and column is None else None
    keys = _keys_in(fields, column)
    if not keys:
        if ids:
            return Prompt(id, (), category, ids, answer=_answer(fields))
        if "input_ids" in fields and column is None:
            return _labelled(fields, id, category)
        wanted = f"the column {column!r}" if column else f"one of {', '.join(COLUMNS)}, or --column"
        raise BadRow("there is no prompt", f"a row needs {wanted}, and this has {', '.join(fields)[:200] or 'nothing'}")
    if keys == ["text"] and column is None and not any(key in fields for key in _REPLY_KEYS):
        return Prompt(id, (text_of(fields["text"], "text"),), category, is_document=True)

    messages, *others = (_messages(key, fields) for key in keys)
    # Data sets often repeat the first message in a field of its own, so only a different one is refused.
    if any(_first_turn(other) != _first_turn(messages) for other in others):
        raise BadRow(f"{' and '.join(keys)} give different prompts", "choose one with --column")
    if messages[0]["role"] != "system" and fields.get("system"):
        messages.insert(0, {"role": "system", "content": text_of(fields["system"], "system")})
    system, turns, replies = (
        tuple(message["content"] for message in messages if message["role"] == role)
        for role in ("system", "user", "assistant")
    )
    prompt = Prompt(
        id, turns, category, ids, next(iter(system), None), replies, _template_options(fields), answer=_answer(fields)
    )
    is_due = messages[-1]["role"] != "assistant" and len(replies) >= len(turns) - 1
    if is_due and (reply := _reply_beside(fields, keys[0])):
        return replace(prompt, transcript=tuple(read_messages([*messages, *reply], "the row")))
    says_more = any(len(message) > 2 or message["role"] == "tool" for message in messages)
    return replace(prompt, transcript=tuple(messages)) if says_more else prompt


def _keys_in(fields: dict[str, Any], column: str | None) -> list[str]:
    if column is not None:
        return [column] if column in fields else []
    if (usual := [key for key in _PROMPT_KEYS if key in fields]) or "prompt_ids" in fields or "input_ids" in fields:
        return usual
    return [key for key in _RARER_KEYS if key in fields and (key != "data" or isinstance(fields[key], list))][:1]


def _first_turn(messages: list[Message]) -> str:
    return next(message["content"] for message in messages if message["role"] == "user").strip().casefold()


def _messages(key: str, fields: dict[str, Any]) -> list[Message]:
    value = decoded(fields[key], key) if key in _CHAT_KEYS else fields[key]
    if key == "instruction":  # Alpaca.
        parts = [text_of(value, key)]
        parts += [text_of(fields["input"], "input")] if str(fields.get("input", "")).strip() else []
        return [
            user("\n\n".join(parts)),
            *([assistant(text_of(fields["output"], "output"))] if fields.get("output") else []),
        ]
    items = value if isinstance(value, list) else [value]
    if not items:
        raise BadRow("the conversation is empty", key)
    if key in _CHAT_KEYS or any(isinstance(item, dict) for item in items):
        return read_messages(items, key)
    texts = [text_of(item, key) for item in items]
    if key == "data":  # The first UltraChat, where the user and the assistant take turns.
        return [(assistant if place % 2 else user)(text) for place, text in enumerate(texts)]
    return [user(text) for text in texts]


def _reply_beside(fields: dict[str, Any], prompt_key: str) -> list[Any]:
    """A reply in a column of its own. Such a column may hold anything else too, which is ignored."""
    for value in (fields.get(key) for key in _REPLY_KEYS if key != prompt_key):
        if isinstance(value, str) and value.strip():
            return [assistant(value)]
        if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].get("role") == "assistant":
            return value
    return []


def _answer(fields: dict[str, Any]) -> str | None:
    """Spec-Bench calls it `reference`, and has one for each turn."""
    answer = fields.get("answer", fields.get("reference"))
    if "answer" not in fields and isinstance(answer, list) and answer:
        answer = answer[-1]
    return str(answer) if isinstance(answer, str | int | float) and str(answer).strip() else None


def _template_options(fields: dict[str, Any]) -> dict[str, Any]:
    variables = decoded(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRow("chat_template_kwargs must be a JSON object")
    if "enable_thinking" in fields:
        switch = str(fields["enable_thinking"]).strip().lower()
        if switch not in ("true", "false"):
            raise BadRow("enable_thinking must be true or false", f"not {switch!r:.40}")
        variables = variables | {"enable_thinking": switch == "true"}
    tools = read_tools(variables.get("tools") or fields.get("tools") or fields.get("functions") or [])
    variables = {key: value for key, value in variables.items() if key != "tools"}
    return variables | {"tools": tools} if tools else variables


def _token_ids(fields: dict[str, Any], key: str) -> tuple[int, ...]:
    ids = fields[key]
    if not (isinstance(ids, list) and ids and all(type(id) is int for id in ids)):
        raise BadRow(f"{key} must list token ids")
    return tuple(ids)


def _labelled(fields: dict[str, Any], id: int | str, category: str | None) -> Prompt:
    """Its prompt is what comes before the first supervised token. With no mask, that is all of it."""
    ids = _token_ids(fields, "input_ids")

    def flags(key: str, off: int) -> list[bool]:
        values = fields.get(key, [1] * len(ids))
        if not isinstance(values, list) or len(values) != len(ids):
            raise BadRow(f"{key} must be a list as long as input_ids")
        if key != "labels" and any(value not in (0, 1) for value in values):
            raise BadRow(f"{key} must hold only 0 and 1")
        return [value != off for value in values]

    mask = flags("loss_mask", 0) if "loss_mask" in fields else flags("labels", _IGNORED_LABEL)
    real = [place for place, attended in enumerate(flags("attention_mask", 0)) if attended]
    ids, supervised = tuple(ids[place] for place in real), tuple(mask[place] for place in real)
    if not any(supervised[1:]):
        raise BadRow("no token after the first is supervised")
    return Prompt(id, (), category, ids[: supervised.index(True)] or ids, labelled=(ids, supervised))
