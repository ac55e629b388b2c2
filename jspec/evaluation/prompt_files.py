"""Read prompt files in the forms that people have them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jspec.errors import JspecError, require
from jspec.identity import options_of
from jspec.models.tokenizer import Message, assistant, user

MAX_BYTES = 2_000_000_000
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
_ROLES |= {"chatgpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_FIRST_FIELDS = ("id", "turns", "category", "prompt_ids", "system", "replies")
_TEXT_KEYS = ("turns", "messages", "conversations", "instruction", "prompt", "question")


@dataclass(frozen=True)
class Prompt:
    """The user's turns of one conversation, or the token ids of one prompt."""

    id: int | str
    turns: tuple[str, ...] = ()
    category: str | None = None
    prompt_ids: tuple[int, ...] | None = None
    system: str | None = None
    replies: tuple[str, ...] = ()  # Answers that came with the file. Only a corpus can use them.

    @property
    def turn_count(self) -> int:
        return len(self.turns) or 1

    def identity(self) -> dict[str, Any]:
        """Its fields for hashing. One added since the first release counts only if it is set."""
        fields = options_of(self)
        return {key: value for key, value in fields.items() if key in _FIRST_FIELDS or value != fields.defaults[key]}

    def messages(self, replies: Sequence[str]) -> list[Message]:
        """The conversation with these replies, up to the user's next turn if there is one."""
        messages: list[Message] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for index, turn in enumerate(self.turns[: len(replies) + 1]):
            messages += [user(turn), *map(assistant, replies[index : index + 1])]
        return messages


def read_prompt_file(path: Path) -> list[Prompt]:
    require(path.is_file(), f"There is no prompt file {path}. Give a file, 'builtin' or 'spec-bench'.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than 2 GB. Split it.")
    prompts, lines_by_id = [], dict[str, int]()
    for index, (line, row) in enumerate(_rows(path)):
        try:
            prompt = _prompt(row, index)
            earlier = lines_by_id.get(str(prompt.id))
            require(earlier is None, f"the id {prompt.id!r} is already used on line {earlier}. Give each row its own")
        except JspecError as error:
            raise JspecError(f"{path}, line {line}: {error}.") from None
        lines_by_id[str(prompt.id)] = line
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


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Each row with the line that it starts on."""
    suffix = path.suffix.lower()
    require(
        suffix not in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".zip"),
        f"{path}: {suffix} files are not read. Use JSON Lines, a JSON array, or text with one prompt a line.",
    )
    text = _decode(path)
    looks_like_json = re.match(r'\s*(\{\s*"|\[\s*[{"\]])', text)
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        yield from _json_rows(text, path)
    else:
        yield from ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_rows(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """The values of a JSON array, or values one after another, on a line each or spread over several."""
    opening = re.match(r"\s*\[", text)
    gap = re.compile(r"[\s,]*" if opening else r"[\s\ufeff]*")
    decoder, at, line, counted = json.JSONDecoder(), opening.end() if opening else 0, 1, 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if opening and text[at] == "]":
            require(not text[at + 1 :].strip(), f"{path}, line {line}: there is more text after the JSON array.")
            return
        try:
            row, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise JspecError(f"{path}, line {line}: this row is not valid JSON ({error}).") from None
        yield line, row
    require(not opening, f"{path}, line {line}: the JSON array is not closed. The file may be cut short.")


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
