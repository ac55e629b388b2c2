"""A model's tokenizer together with the way it formats a chat."""

import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from jspec.errors import JspecError, require
from jspec.files import digest

Message = Mapping[str, str]  # {"role": ..., "content": ...}

# Some templates print today's date, which would change every result from day to day.
PINNED_DATE = datetime.datetime(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Tokenizer:
    backend: Any  # A transformers tokenizer.
    template: str | None  # None takes plain text.
    system: str | None = None
    thinking: bool | None = None

    @classmethod
    def load(cls, folder: Path, system: str | None, template: str | None, thinking: bool | None) -> "Tokenizer | None":
        """`template` is a Jinja file, "none" for plain text, or None for the model's own."""
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            require(
                system is None and template is None and thinking is None,
                f"{folder} has no tokenizer, so system, chat_template and thinking cannot be used.",
            )
            return None
        from transformers import AutoTokenizer  # Slow to import, and not every model needs it.

        try:
            backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Its Rust core raises bare exceptions.
            raise JspecError(f"Cannot read the tokenizer in {folder}: {error}") from None
        if template is None:
            text = backend.get_chat_template() if backend.chat_template else None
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
        return cls(backend, text, system, thinking)

    @functools.cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give every id the same meaning."""
        return digest(self.backend.get_vocab())

    def encode(self, text: str) -> list[int]:
        """The ids of formatted text. A template writes its own start token, so none is added."""
        return self.backend.encode(text, add_special_tokens=self.template is None, verbose=False)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def format(self, messages: Sequence[Message], reply: bool = True) -> str:
        """The text of a conversation. With `reply`, it ends where the assistant's answer begins."""
        if self.template is None:
            return "\n".join(message["content"] for message in messages)
        if self.system is not None:
            messages = [{"role": "system", "content": self.system}, *(m for m in messages if m["role"] != "system")]
        switches = {} if self.thinking is None else {"enable_thinking": self.thinking}
        try:
            return self.backend.apply_chat_template(
                list(messages),
                chat_template=_CLOCK.sub(lambda call: repr(PINNED_DATE.strftime(call[2])), self.template),
                add_generation_prompt=reply,
                tokenize=False,
                **switches,
            )
        except jinja2.TemplateError as error:
            raise JspecError(f"The chat template failed: {error}") from None

    def encode_chat(self, messages: str | Sequence[Message]) -> list[int]:
        """The prompt ids for a conversation, or for one user message."""
        return self.encode(self.format([user(messages)] if isinstance(messages, str) else messages))


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}
