"""Any two drafters by one name, A+B."""

import dataclasses
import functools
import typing
from typing import Any

from jspec.core.plugins import Factory, NoOptions
from jspec.drafters.merged import MergedDrafter
from jspec.models.model import Model


def _second_names(first: Factory, second: Factory) -> dict[str, str]:
    """What each option of the second drafter is called beside the first's."""
    return {name: f"second_{name}" if name in first.option_names else name for name in second.option_names}


def split_options(first: Factory, second: Factory, config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    return (
        {name: getattr(config, name) for name in first.option_names},
        {name: getattr(config, shared) for name, shared in _second_names(first, second).items()},
    )


@functools.cache
def merged_factory(first: Factory, second: Factory) -> Factory:
    """Its options are those of both."""
    fields: list[Any] = []
    for part, names in ((first, {name: name for name in first.option_names}), (second, _second_names(first, second))):
        hints = typing.get_type_hints(part.config_type)
        for one in dataclasses.fields(part.config_type):
            default = dataclasses.field(default=one.default, default_factory=one.default_factory)
            fields.append((names[one.name], hints[one.name], default))
    # The bases give the command line the options' descriptions.
    bases = dict.fromkeys(part.config_type for part in (first, second) if part.config_type is not NoOptions)
    frozen = tuple(base for base in bases if base.__dataclass_params__.frozen)

    def build(config: Any, target: Model) -> MergedDrafter:
        options = split_options(first, second, config)
        return MergedDrafter(first(options[0], target=target), second(options[1], target=target))

    build.__annotations__["config"] = dataclasses.make_dataclass(
        "Options", fields, bases=frozen, frozen=True, kw_only=True
    )
    return Factory(f"{first.name}+{second.name}", build)
