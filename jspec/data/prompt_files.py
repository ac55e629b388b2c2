"""Read prompt files in the forms that people have them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyjson5

from jspec.common.errors import JspecError, require
from jspec.models.tokenizer import Message, assistant, user
from jspec.storage.identity import options_of

MAX_BYTES = 2_000_000_000
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
_ROLES |= {"chatgpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_FIRST_FIELDS = ("id", "turns", "category", "prompt_ids", "system", "replies")
_TEXT_KEYS = ("turns", "messages", "conversations", "instruction", "prompt", "question")


@dataclass(frozen=True)
class Prompt:
    """The user's turns of one conversation, or the token ids of one prompt."""

    id: int | str
    """Unique within a set. With the seed, it fixes the random numbers."""
    turns: tuple[str, ...] = ()
    """The user's messages."""
    category: str | None = None
    """For breakdowns and subsets."""
    prompt_ids: tuple[int, ...] | None = None
    """Token ids, in place of text."""
    system: str | None = None
    """A system message."""
    replies: tuple[str, ...] = ()
    """Answers that came with the file. Only a corpus can use them."""

    @property
    def turn_count(self) -> int:
        """How many samples it gives."""
        return len(self.turns) or 1

    def identity(self) -> dict[str, Any]:
        """Its fields for hashing. One added since the first release counts only if it is set."""
        fields = options_of(self)
        return {key: value for key, value in fields.items() if key in _FIRST_FIELDS or value != fields.defaults[key]}

    def messages(self, replies: Sequence[str]) -> list[Message]:
        """The conversation with these `replies`, up to the user's next turn if there is one."""
        messages: list[Message] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for index, turn in enumerate(self.turns[: len(replies) + 1]):
            messages += [user(turn), *map(assistant, replies[index : index + 1])]
        return messages


def read_prompt_file(path: Path) -> list[Prompt]:
    require(path.is_file(), f"There is no prompt file {path}. Give a file, 'builtin' or 'spec-bench'.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than 2 GB. Split it.")
    prompts, places_by_id = [], dict[str, str]()
    for index, (place, row) in enumerate(_rows(path)):
        try:
            prompt = _prompt(row, index)
            earlier = places_by_id.get(str(prompt.id))
            require(earlier is None, f"the id {prompt.id!r} is already used on {earlier}. Give each row its own")
        except JspecError as error:
            raise JspecError(f"{path}, {place}: {error}.") from None
        places_by_id[str(prompt.id)] = place
        prompts.append(prompt)
    require(prompts, f"{path} holds no prompts.")
    return prompts


def _decode(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise JspecError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise JspecError(f"{path}, line {line}: there is a NUL character. Is this a text file?")
    return re.sub(r"\r\n?", "\n", text).removesuffix("\x1a")


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row with its place: the line that it starts on, or its number in an array."""
    suffix = path.suffix.lower()
    require(
        suffix not in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".zip"),
        f"{path}: {suffix} files are not read. Use JSON Lines, a JSON array, or text with one prompt a line.",
    )
    text = _decode(path)
    looks_like_json = re.match(r'\s*(\{\s*"|\[\s*[{"\]])', text)
    if suffix not in (".json", ".jsonl", ".ndjson") and not looks_like_json:
        return ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return _array_rows(text, path) if text.lstrip().startswith("[") else _consecutive_rows(text, path)


def _array_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    try:
        rows = pyjson5.loads(text)  # Unlike `json`, it takes a comma after the last row.
    except pyjson5.Json5Exception as error:
        raise JspecError(f"{path} is not a whole JSON array: {error.message} (counted in characters).") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _consecutive_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Values one after another, on a line each or spread over several."""
    decoder, next_value, line, start, end = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), 1, 0, 0
    while found := next_value.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise JspecError(f"{path}, line {line}: this row is not valid JSON ({error}).") from None
        yield f"line {line}", row


def _lowered(row: Any, what: str) -> dict[str, Any]:
    require(isinstance(row, dict), f"{what} must be a JSON object, not {row!r:.40}")
    lowered: dict[str, Any] = {}
    for key, value in row.items():
        if value is not None:
            name = key.strip().lower()
            require(lowered.setdefault(name, value) == value, f"the key {name!r} appears twice, in different case")
    return lowered


def _prompt(row: Any, index: int) -> Prompt:
    fields = {"prompt": row} if isinstance(row, str) else _lowered(row, "a row")
    id = fields.get("question_id", fields.get("id", index))
    id = int(id) if isinstance(id, float) and id.is_integer() else id
    require(type(id) in (int, str), f"the id must be a whole number or a string, not {id!r:.40}")
    category = None if "category" not in fields else str(fields["category"])
    ids: Any = fields.get("prompt_ids")
    if ids is not None:
        require(isinstance(ids, list) and ids and all(type(i) is int for i in ids), "prompt_ids must list token ids")
    found = [_conversation(key, fields) for key in _TEXT_KEYS if key in fields]
    if not found:
        require(ids, f"there is no prompt. A row needs one of {', '.join(_TEXT_KEYS)} or prompt_ids")
        return Prompt(id, (), category, tuple(ids or ()))
    # Data sets often repeat the first message in a field of its own, which is no ambiguity.
    keys = " and ".join(key for key in _TEXT_KEYS if key in fields)
    require(len({turns[0] for _, turns, _ in found}) == 1, f"{keys} give different prompts. Keep one of them")
    system, turns, replies = found[0]
    if system is None and fields.get("system"):
        system = _text(fields["system"], "system")
    return Prompt(id, turns, category, ids and tuple(ids), system, replies)


def _conversation(key: str, fields: dict[str, Any]) -> tuple[str | None, tuple[str, ...], tuple[str, ...]]:
    """The system prompt, the user's turns and the replies."""
    value = fields[key]
    if key == "instruction":
        parts = [
            _text(value, key),
            *([_text(fields["input"], "input")] if str(fields.get("input", "")).strip() else []),
        ]
        return None, ("\n\n".join(parts),), (_text(fields["output"], "output"),) if fields.get("output") else ()
    items = value if isinstance(value, list) else [value]
    require(items, f"{key} is empty")
    if not any(isinstance(item, dict) for item in items) and key not in ("messages", "conversations"):
        return None, tuple(_text(item, key) for item in items), ()
    said: dict[str, list[str]] = {"system": [], "user": [], "assistant": []}
    for place, item in enumerate(items):
        message = _lowered(item, f"each entry of {key}")
        named = str(message.get("role", message.get("from", "user"))).strip().lower()
        require(named in _ROLES, f"the role {named!r} is not supported, only system, user and assistant")
        role, due = _ROLES[named], "user" if len(said["user"]) == len(said["assistant"]) else "assistant"
        require(
            role == due or (role, place) == ("system", 0),
            f"entry {place + 1} of {key} is {named}'s, but {due}'s is due",
        )
        said[role].append(_text(message.get("content", message.get("value")), f"entry {place + 1} of {key}"))
    require(said["user"], f"{key} has no user message")
    return next(iter(said["system"]), None), tuple(said["user"]), tuple(said["assistant"])


def _text(value: Any, what: str) -> str:
    if isinstance(value, list):  # OpenAI's content parts.
        value = "".join(_text(_lowered(part, f"each part of {what}").get("text"), what) for part in value)
    require(isinstance(value, str) and value.strip(), f"{what} must be text that is not empty, not {value!r:.40}")
    require(not re.search("[\ud800-\udfff]", value), f"{what} holds half of a surrogate pair")
    return value
