"""The best known options for an EAGLE-3 head, in one word."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from jspec.common.console import say
from jspec.common.errors import require
from jspec.heads.eagle import Eagle3Config, can_be_wired
from jspec.models.model import Model
from jspec.storage.identity import options_of
from jspec.training.config import TrainConfig

_OPTIONS: dict[str, dict[str, Any]] = {
    # The winner of experiments/shipped_head/search.py.
    "small": {"optimizer": "muon", "learning_rate": 5e-3, "sampled_vocab": 2048},
    # The EAGLE-3 authors' unrolling and rate, and a draft vocabulary of the size that their heads have.
    "large": {"unroll": 7, "draft_vocab": 32_000, "learning_rate": 5e-5, "row_length": 2048, "batch_tokens": 16_384},
}
WIRED = {"wired": True, "rope_theta": 1e9}


def with_recipe(config: TrainConfig, target: Model) -> TrainConfig:
    """`config`, with its recipe's value for each option that it leaves at the default."""
    if config.recipe is None:
        return config
    chosen = {
        key: value
        for key, value in _OPTIONS[config.recipe].items()
        if getattr(config, key) == getattr(TrainConfig, key)
    }
    vocabulary, of_head = min(config.draft_vocab, target.vocab_size), {}
    if chosen.get("sampled_vocab", 0) >= vocabulary:
        del chosen["sampled_vocab"]
    if config.recipe == "small":
        given = options_of(Eagle3Config()) | config.arch_options
        if can_be_wired(Eagle3Config(**{key: given[key] for key in ("taps", "kv_heads")}), target, vocabulary):
            of_head = {key: value for key, value in WIRED.items() if given[key] == given.defaults[key]}
        else:
            say("The wired start is left out. It needs 3 attention heads, tap 0, and a draft token for each channel.")
    listed = ", ".join(f"{key} {value}" for key, value in (chosen | of_head).items())
    say(f"The recipe {config.recipe} sets {listed or 'nothing'}.")
    return replace(config, recipe=None, arch_options=config.arch_options | of_head, **chosen)


def refuse_overridden(config: TrainConfig, given: Container[str]) -> None:
    """A config cannot tell a default that was typed from one that was not, but a command line or a file can."""
    for key, value in _OPTIONS.get(config.recipe or "", {}).items():
        require(
            key not in given or getattr(config, key) != getattr(TrainConfig, key),
            f"The recipe {config.recipe} would replace this {key} with {value}. Leave one of the two out.",
        )
    require(
        config.recipe != "small" or "wired" not in given or config.arch_options.get("wired"),
        "The recipe small would turn wired on. Leave one of the two out.",
    )
