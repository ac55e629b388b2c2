"""The facts about a model that are not its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError
from jspec.models.tokenizer import Tokenizer


def pinned_name(name: str, revision: str | None) -> str:
    """The name under which `load_target` gives that very commit. A folder has no revision."""
    return f"{name.partition('@')[0]}@{revision}" if revision else name


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a model came from, and how it reads text. All origins are equal, so other weights compile nothing."""

    name: str = "(in memory)"
    revision: str | None = None
    tokenizer: Tokenizer | None = None
    end_tokens: tuple[int, ...] = ()
    architectures: tuple[str, ...] = ()
    generation: Mapping[str, Any] = field(default_factory=dict)  # Its generation_config.json.
    # Where jspec now reads these files otherwise than its first release did, which makes that one's results stale.
    corrections: tuple[str, ...] = ()
    has_layers: bool = True  # False while their weights are still on the disk.
    folder: Path = Path()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

    @property
    def bare_name(self) -> str:
        """Without any `@revision`."""
        return self.name.partition("@")[0] if self.revision else self.name

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "revision": self.revision}

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise JspecError(f"{self.name} has no tokenizer, which {purpose} needs. Give token ids instead.")
        return self.tokenizer
