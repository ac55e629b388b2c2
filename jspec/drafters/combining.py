"""Any two drafters by one name, A+B."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jspec.common.errors import unknown
from jspec.common.options import Option
from jspec.core.plugins import Factory
from jspec.drafters.merged import MergedDrafter


@dataclass(frozen=True)
class DrafterFactory:
    """Builds one drafter, or merges two. An option of the second that the first has too is called second_NAME."""

    parts: tuple[Factory, ...]

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def build(self) -> Any:
        return self.parts[0].build if len(self.parts) == 1 else MergedDrafter

    @property
    def options(self) -> dict[str, Option]:
        return {name: part.options[own] for part, names in self._names() for name, own in names.items()}

    def _names(self) -> list[tuple[Factory, dict[str, str]]]:
        """Each part, with its own name for each option that it takes."""
        first, *others = self.parts
        return [(first, {name: name for name in first.options})] + [
            (part, {f"second_{name}" if name in first.options else name: name for name in part.options})
            for part in others
        ]

    def split(self, options: Mapping[str, Any] | None) -> list[dict[str, Any]]:
        """The options of each part, under its own names."""
        given = options or {}
        for name in given.keys() - self.options.keys():
            raise unknown(f"option of {self.name}", name, self.options)
        return [{own: given[name] for name, own in names.items() if name in given} for _, names in self._names()]

    def values(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        """The value of every option, given or not."""
        found: dict[str, Any] = {}
        for (part, names), given in zip(self._names(), self.split(options), strict=True):
            values = part.values(given)
            found |= {name: values[own] for name, own in names.items()}
        return found

    def __call__(self, options: Mapping[str, Any] | None, **context: Any) -> Any:
        built = [part(given, **context) for part, given in zip(self.parts, self.split(options), strict=True)]
        return built[0] if len(built) == 1 else MergedDrafter(*built)
