"""The facts about a model that are not its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import JspecError
from jspec.models import hub
from jspec.models.generation_config import read_generation_config
from jspec.models.tokenizer import Tokenizer
from jspec.storage.files import PathLike


def pinned_name(name: str, revision: str | None) -> str:
    """The name under which `load_target` gives that very commit. A folder has no revision."""
    return f"{name.partition('@')[0]}@{revision}" if revision else name


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a target came from, and how it reads text. `Origin.load` reads one from files."""

    name: str = "(in memory)"
    """What results and messages call the target."""
    revision: str | None = None
    """Its commit on the Hub."""
    tokenizer: Tokenizer | None = None
    """Without one, prompts are token ids."""
    end_tokens: tuple[int, ...] = ()
    """The ids that end a reply."""
    architectures: tuple[str, ...] = ()
    """The classes that its config names, which some formats of heads repeat."""
    generation: Mapping[str, Any] = field(default_factory=dict)
    """Its generation_config.json."""
    template_adds_end_token: bool = False
    """Whether one of `end_tokens` comes from the chat template alone."""
    folder: Path = Path()
    """Where its files lie."""

    @classmethod
    def load(
        cls, name: PathLike, system: str | None = None, chat_template: str | None = None, thinking: bool | None = None
    ) -> "Origin":
        """The tokenizer and end tokens of the folder or Hugging Face model `name`, for a target of your own. `system`,
        `chat_template` and `thinking` are as in `load_target`.
        """
        folder, _ = hub.fetch(name, hub.SMALL_FILES)
        return read_origin(str(name), folder, None, {}, Tokenizer.load(folder, system, chat_template, thinking))

    def __eq__(self, other: object) -> bool:
        """All origins are equal, so that a model with other weights compiles nothing."""
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

    @property
    def bare_name(self) -> str:
        """Without any `@revision`."""
        return self.name.partition("@")[0] if self.revision else self.name

    def describe(self) -> dict[str, Any]:
        """What stands for it in the identity of a plug-in that holds it."""
        return {"name": self.name, "revision": self.revision}

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        """Its tokenizer, or an error that says which `purpose` needs one."""
        if self.tokenizer is None:
            raise JspecError(f"{self.name} has no tokenizer, which {purpose} needs. Give token ids instead.")
        return self.tokenizer


def read_origin(
    name: str, folder: Path, revision: str | None, config: Mapping[str, Any], tokenizer: Tokenizer | None
) -> Origin:
    generation = read_generation_config(folder)
    declared = (generation if (folder / "generation_config.json").exists() else config).get("eos_token_id")
    if declared is None and tokenizer is not None:
        declared = tokenizer.end_token
    end_tokens = () if declared is None else tuple(declared) if isinstance(declared, list) else (declared,)
    declared_count = len(end_tokens)
    if tokenizer and (closing := tokenizer.turn_end()) is not None and closing not in end_tokens:
        warn(
            f"The chat template ends a reply with {tokenizer.piece(closing)!r}, which {name} does not list as an end "
            "token. It is taken as one.",
            once=True,
        )
        end_tokens += (closing,)
    architectures, is_added = tuple(config.get("architectures") or ()), len(end_tokens) > declared_count
    return Origin(name, revision, tokenizer, end_tokens, architectures, generation, is_added, folder)
