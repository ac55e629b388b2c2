"""A model's tokenizer together with the way it formats a chat."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.models import chat_template
from jspec.models.hub import SMALL_FILES
from jspec.models.reasoning import THINK_TAGS, ReasoningForm, form_of
from jspec.models.text_limits import TOO_DEEP, TOO_LONG, is_too_deep, is_too_long
from jspec.storage.identity import digest, disk_cached

Message = Mapping[str, Any]  # {"role": ..., "content": ...}, and perhaps reasoning or tool calls.
Variables = Mapping[str, Any] | None  # What else the chat template is given, such as `tools`.

TEXT_OF = {"system": "a system message", "user": "a user's message", "assistant": "the text of a reply"}
_MARKER = "TEXT-GOES-HERE"
_PROMPT_TAIL = 32  # Tokens, which are enough to show whether a prompt opens the reasoning.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    core: tokenizers.Tokenizer
    named_tokens: Mapping[str, Any]  # Such as bos_token and eos_token, which templates use.
    template: str | None  # None takes plain text.
    system: str | None = None
    thinking: bool | None = None
    has_own_template: bool = True  # The model's, and not one that the user gave.

    def __repr__(self) -> str:
        return f"Tokenizer({self.core.get_vocab_size():,} tokens, {'a' if self.template else 'no'} chat template)"

    @classmethod
    def load(cls, folder: Path, system: str | None, template: str | None, thinking: bool | None) -> "Tokenizer | None":
        """`template` is a Jinja file, "none" for plain text, or None for the model's own."""
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            require(
                system is None and template is None and thinking is None,
                f"{folder} has no tokenizer, so system, chat_template and thinking cannot be used.",
            )
            return None
        files = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern))
        inputs = [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files]
        versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
        parts = disk_cached("tokenizers", [versions, inputs], lambda: _parts_of(folder))
        if template is None:
            text = parts["template"]
        elif template == "none":
            text = None
        else:
            require(Path(template).is_file(), f"There is no chat template file {template}. Give a file, or 'none'.")
            text = Path(template).read_text(encoding="utf-8-sig")
        require(system is None or text, "A system prompt needs a chat template. Give one with chat_template.")
        require(
            thinking is None or "enable_thinking" in (text or ""),
            "This chat template has no thinking switch, so thinking cannot be set.",
        )
        core = tokenizers.Tokenizer.from_str(parts["core"])
        core.encode_special_tokens = parts["split_special_tokens"]
        return cls(core, parts["named_tokens"], text, system, thinking, text == parts["template"])

    @functools.cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give every id the same meaning."""
        return digest(self.core.get_vocab())

    @functools.cached_property
    def steps(self) -> dict[str, str]:
        """A hash of each step between text and ids. Tokenizers with one vocabulary can differ in these."""
        steps = json.loads(self.core.to_str())
        steps |= {"merges": steps.pop("model") | {"vocab": None}, "named_tokens": self.named_tokens}
        steps["split_special_tokens"] = self.core.encode_special_tokens
        return {name: digest(step) for name, step in steps.items() if name not in ("version", "truncation", "padding")}

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether every id that both have means the same. One may have added tokens that the other lacks."""
        smaller, larger = sorted((self.core.get_vocab(), other.core.get_vocab()), key=len)
        return smaller.items() <= larger.items()

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """Those that `decode` leaves out."""
        return {token.content: id for id, token in self.core.get_added_tokens_decoder().items() if token.special}

    @property
    def end_token(self) -> int | None:
        return self.core.token_to_id(self.named_tokens["eos_token"]) if "eos_token" in self.named_tokens else None

    def without_special_tokens(self, text: str) -> str:
        return self._special_texts.sub("", text)

    @functools.cached_property
    def _special_texts(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True))) or "(?!)")

    def turn_end(self) -> int | None:
        """The special token with which the template closes a reply, if it has one.

        The last reply is shown as it was generated, so it counts first. gpt-oss closes earlier ones otherwise.
        """
        chat = [user("a"), assistant(_MARKER)]
        closing = self._after_marker(chat, reply=False).strip()
        tokens = self._special_texts.findall(closing)
        if len(tokens) > 1 and self.reasoning and tokens[0] in self.reasoning.closing:  # It also ends the reasoning.
            closing = closing.removeprefix(tokens[0])
        as_last = self._first_token(closing)
        return self._first_token(self._after_marker([*chat, user("b")], reply=False)) if as_last is None else as_last

    def call_end(self) -> int | None:
        """The special token that ends a reply which calls a tool, such as GLM-4.5's `<|observation|>`."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": _MARKER}}}
        chat = [user("a"), {**assistant(""), "tool_calls": [call]}]
        result = {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": "b"}
        as_last = self._after_marker(chat, reply=False).rstrip()
        if self._first_token(self._after_marker([user("a"), assistant(_MARKER)], reply=False)) is None:
            # This template closes no reply, so the model stops by opening the next turn.
            return self._first_token(self._after_marker([*chat, result], reply=True).removeprefix(as_last))
        closing = [token for token in self._special_texts.findall(as_last)[-1:] if as_last.endswith(token)]
        return self.special_tokens[closing[0]] if closing else None

    def user_end(self) -> int | None:
        """The special token that follows a user's message, if there is one."""
        return self._first_token(self._after_marker([user(_MARKER)], reply=True))

    def _after_marker(self, messages: Sequence[Message], reply: bool) -> str:
        try:
            return self.render(messages, reply).partition(_MARKER)[2] if self.template else ""
        except JspecError:  # The template does not take such a conversation.
            return ""

    def _first_token(self, text: str) -> int | None:
        found = self._special_texts.match(text.lstrip())
        return self.special_tokens[found[0]] if found else None

    @functools.cached_property
    def reasoning(self) -> ReasoningForm | None:
        """How the model marks its reasoning. None if neither its template nor its vocabulary knows of any."""
        if self.template is None:
            return None
        thinker = replace(self, thinking=True)
        return form_of(self.template, thinker.render) or (
            None if self.core.token_to_id(THINK_TAGS.opening.strip()) is None else THINK_TAGS
        )

    def split_reply(self, prompt_ids: Sequence[int], reply: str) -> tuple[slice, int]:
        """Where the reasoning lies in a reply that shows its special tokens, and where its answer begins."""
        # A fine-tuned model may reason in the usual tags though its template knows nothing of them.
        return (self.reasoning or THINK_TAGS).split(self.decode(prompt_ids[-_PROMPT_TAIL:], special=True), reply)

    def reply_in(self, prompt_ids: Sequence[int], ids: Sequence[int], text: str | None) -> Message:
        """The message that these new `ids` say, with any reasoning apart from its answer.

        `text` is their text, which may end early, at a stop string.
        """
        reply, text = self.decode(ids, special=True), text or ""
        thought, start = self.split_reply(prompt_ids, reply)
        if not start:
            return assistant(text)
        reasoning = self.without_special_tokens(reply[thought]).strip()
        start = len(self.without_special_tokens(reply[:start])) + len(self.decode_output(ids)) - len(self.decode(ids))
        return {**assistant(text[start:].lstrip()), **({"reasoning_content": reasoning} if reasoning else {})}

    def encode(self, text: str) -> list[int]:
        """The ids of formatted text. A start token is added to plain text that lacks one; a template writes its own."""
        return self._encode(text, self.template is None and not self.has_start(text))

    def has_start(self, text: str) -> bool:
        return text.startswith(self.named_tokens.get("bos_token") or ())

    def encode_piece(self, text: str) -> list[int]:
        """The ids of text from the middle of a sequence."""
        return self._encode(text, False)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        require(not is_too_long([text]), f"The prompt {TOO_LONG}. Shorten it.")
        if broken := re.search("[\ud800-\udfff]", text):
            raise JspecError(f"The text has {broken[0]!a}, which is half of a character. Check its encoding.")
        return self.core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        ids = np.atleast_1d(np.asarray(ids, int)).tolist()
        text = self.core.decode(ids, skip_special_tokens=not special)
        if "\ufffd" not in text or not self._bytes:
            return text
        hidden = set(() if special else self.special_tokens.values())
        shown = [id for id in ids if id not in hidden and self.core.id_to_token(id) is not None]
        return self.core.decode(self._with_valid_bytes(shown), skip_special_tokens=False)

    @functools.cached_property
    def _bytes(self) -> dict[int, int]:
        """The byte that each byte-fallback token stands for. Empty for other tokenizers."""
        ids = {self.core.token_to_id(_byte_token(byte)): byte for byte in range(256)}
        return {id: byte for id, byte in ids.items() if id is not None}

    def _with_valid_bytes(self, ids: list[int]) -> list[int]:
        """The library discards a whole run of byte tokens if one character in it is broken. This replaces only that."""
        valid: list[int] = []
        for are_bytes, run in itertools.groupby(ids, self._bytes.__contains__):
            if are_bytes:
                mended = bytes(self._bytes[id] for id in run).decode(errors="replace").encode()
                valid += [id for byte in mended if (id := self.core.token_to_id(_byte_token(byte))) is not None]
            else:
                valid += run
        return valid

    def decode_output(self, ids: Sequence[int]) -> str:
        """The text of new tokens. After plain text they continue the prompt, so a first space is theirs."""
        return self._decode_in_place(ids, special=False) if self.keeps_first_space else self.decode(ids)

    def piece(self, id: int) -> str:
        """One token's text, as it reads in the middle of a sequence."""
        return self._decode_in_place([id], special=True)

    @functools.cached_property
    def keeps_first_space(self) -> bool:
        """SentencePiece drops the space that a text begins with, which is wrong for a continuation."""
        word = self.encode_piece("a b")[-1:]
        return self.template is None and self.decode(word) != self._decode_in_place(word, special=False)

    def _decode_in_place(self, ids: Sequence[int], special: bool) -> str:
        before = self.encode_piece("a")
        return self.decode([*before, *ids], special).removeprefix(self.decode(before, special))

    def format(self, messages: Sequence[Message], reply: bool = True, variables: Variables = None) -> str:
        """The text of a conversation. With `reply`, it ends where the assistant's reply begins."""
        require(not is_too_deep([messages, variables]), f"The prompt {TOO_DEEP}. Flatten them.")
        text = self.format_quietly(messages, reply, variables)
        for change in self.changes(self.with_system(messages), variables, text):
            warn(f"In a prompt, {change}.", once=True)
        return text

    def format_quietly(self, messages: Sequence[Message], reply: bool = True, variables: Variables = None) -> str:
        """For callers that count for themselves what the template leaves out."""
        return self.render(self.with_system(messages), reply, variables)

    def with_system(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.system is None:
            return messages
        return [{"role": "system", "content": self.system}, *(m for m in messages if m["role"] != "system")]

    def with_thinking(self, variables: Variables) -> dict[str, Any]:
        return dict(variables or {}) | ({} if self.thinking is None else {"enable_thinking": self.thinking})

    def render(self, messages: Sequence[Message], reply: bool, variables: Variables = None) -> str:
        """The template's text for just these messages, with no system prompt added."""
        if self.template is None:
            return "\n".join(message["content"] for message in messages)
        if "reasoning_content" not in self.template:  # It may have another name for that, as gpt-oss's has.
            messages = [
                {"thinking": text, "reasoning": text, **one} if (text := one.get("reasoning_content")) else one
                for one in messages
            ]
        own = {"messages": list(messages), "add_generation_prompt": reply}
        return chat_template.render(self.template, {**self.with_thinking(variables), **self.named_tokens, **own})

    def changes(self, messages: Sequence[Message], variables: Variables, text: str) -> Iterator[str]:
        """Each way in which the model will not see what was written, now that it is formatted as `text`."""
        for name in variables or ():
            if name not in (self.template or ""):
                yield f"the chat template does not use {name!r:.60}"
        for message in messages if self.template else ():
            if message["role"] in ("system", "user") and isinstance(content := message["content"], str):
                what = TEXT_OF[message["role"]]
                if content.strip() not in text:
                    yield f"the chat template changes {what}"
                if not self.core.encode_special_tokens and (token := self._special_texts.search(content)):
                    yield f"{what} holds the special token {token[0]}, which the model does not see as text"

    def encode_chat(self, messages: str | Sequence[Message], variables: Variables = None) -> list[int]:
        """The prompt ids for a conversation, or for one user message."""
        return self.encode(
            self.format([user(messages)] if isinstance(messages, str) else messages, variables=variables)
        )


def _byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


def _parts_of(folder: Path) -> dict[str, Any]:
    """What transformers makes of a folder, as plain values that a later run can read without importing it."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its Rust core raises bare exceptions.
        raise JspecError(f"Cannot read the tokenizer in {folder}: {error}") from None
    require(
        hasattr(loaded, "backend_tokenizer"),
        f"The tokenizer {type(loaded).__name__} is not supported, since it does not run on the tokenizers library.",
    )
    core = loaded.backend_tokenizer
    core.no_truncation()
    core.no_padding()
    return {
        "core": core.to_str(),
        "split_special_tokens": bool(loaded.split_special_tokens),
        "named_tokens": loaded.special_tokens_map,
        "template": loaded.get_chat_template() if loaded.chat_template else None,
    }


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}
