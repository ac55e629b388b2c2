"""The built-in drafters, and their factories by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jspec.drafters.eagle import EagleConfig, load_eagle
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.model import load_model_drafter
from jspec.drafters.ngram import NgramConfig, NgramDrafter
from jspec.drafters.plain import NoDrafter
from jspec.models.model import Model


@dataclass(frozen=True)
class EagleNgramConfig(NgramConfig, EagleConfig):
    pass


def load_eagle_ngram(config: EagleNgramConfig, target: Model) -> MergedDrafter:
    return MergedDrafter(load_eagle(config, target), NgramDrafter(config, target))


DRAFTERS: dict[str, Callable[..., Any]] = {
    "none": NoDrafter,
    "eagle": load_eagle,
    "model": load_model_drafter,
    "ngram": NgramDrafter,
    "eagle+ngram": load_eagle_ngram,
}
