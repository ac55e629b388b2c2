"""A model's tokenizer together with the way it formats a chat."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jspec.errors import JspecError, require
from jspec.files import digest, remembered
from jspec.models import chat_template
from jspec.models.hub import SMALL_FILES

Message = Mapping[str, str]  # {"role": ..., "content": ...}

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Tokenizer:
    folder: Path
    core: tokenizers.Tokenizer
    named_tokens: Mapping[str, Any]  # Such as bos_token and eos_token, which templates use.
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
        files = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern))
        inputs = [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files]
        versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
        parts = remembered("tokenizers", [versions, inputs], lambda: _parts_of(_load_with_transformers(folder)))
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
        return cls(folder, core, parts["named_tokens"], text, system, thinking)

    @functools.cached_property
    def backend(self) -> Any:
        """The same tokenizer as a transformers object."""
        return _load_with_transformers(self.folder)

    @functools.cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give every id the same meaning."""
        return digest(self.core.get_vocab())

    @property
    def end_token(self) -> int | None:
        return self.core.token_to_id(self.named_tokens["eos_token"]) if "eos_token" in self.named_tokens else None

    def encode(self, text: str) -> list[int]:
        """The ids of formatted text. A template writes its own start token, so none is added."""
        return self.core.encode(text, add_special_tokens=self.template is None).ids

    def encode_piece(self, text: str) -> list[int]:
        """The ids of text from the middle of a sequence."""
        return self.core.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.core.decode(np.atleast_1d(np.asarray(ids, int)).tolist(), skip_special_tokens=not special)

    def format(self, messages: Sequence[Message], reply: bool = True) -> str:
        """The text of a conversation. With `reply`, it ends where the assistant's answer begins."""
        if self.template is None:
            return "\n".join(message["content"] for message in messages)
        if self.system is not None:
            messages = [{"role": "system", "content": self.system}, *(m for m in messages if m["role"] != "system")]
        switches = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return chat_template.render(
            self.template, messages=list(messages), add_generation_prompt=reply, **switches, **self.named_tokens
        )

    def encode_chat(self, messages: str | Sequence[Message]) -> list[int]:
        """The prompt ids for a conversation, or for one user message."""
        return self.encode(self.format([user(messages)] if isinstance(messages, str) else messages))


def _load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its Rust core raises bare exceptions.
        raise JspecError(f"Cannot read the tokenizer in {folder}: {error}") from None


def _parts_of(loaded: Any) -> dict[str, Any]:
    """What transformers makes of a folder, as plain values. With these at hand, a later run need not import it."""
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
