"""Warn of what a run was asked for and will not do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jspec.common.console import warn
from jspec.common.sharding import DATA
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN
from jspec.data.encoding import encode
from jspec.data.prompt import Prompt, sample_count
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.models.generation_config import requested_settings, unsupported_settings
from jspec.models.target import Target
from jspec.verifiers.match import Match


def warn_of_idle_options(decoder: Decoder, settings: Settings, config: EngineConfig, prompts: Sequence[Prompt]) -> None:
    target = decoder.target
    for message in (
        *_of_sampling(target, settings),
        *_of_decoding(decoder, settings, config, len(prompts)),
        *_of_prompts(target, settings, config, prompts),
    ):
        warn(message, once=True)


def warn_of_copies(settings: Settings, samples: int | None) -> None:
    """They are still decoded, since a load of copies can be what is to be timed."""
    if sample_count(samples) > 1 and (settings.temperature == 0 or settings.top_k == 1):
        warn(
            f"Decoding is greedy, so the {samples} samples of each prompt are copies, which narrow no interval. Set a "
            "temperature, or leave samples out.",
            once=True,
        )


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def _of_sampling(target: Target, settings: Settings) -> Iterator[str]:
    if settings.temperature == 0 and (settings.top_k or settings.top_p < 1):
        yield "top_k and top_p have no effect at temperature 0."
    if settings.temperature == 0 and settings.seed:
        yield "seed has no effect at temperature 0."
    if settings.top_k >= target.vocab_size:
        yield f"top_k has no effect, since the vocabulary has only {target.vocab_size} tokens."
    file, default = f"The generation_config.json of {target.origin.name}", Settings()
    asked = requested_settings(target.origin.generation).items()
    if left := {name: value for name, value in asked if getattr(settings, name) == getattr(default, name)}:
        yield f"{file} sets {_listed(left)}, which this run does not apply. --generation-config applies them."
    if lacking := unsupported_settings(target.origin.generation):
        yield f"{file} sets {_listed(lacking)}, which jspec cannot apply."


def _of_decoding(decoder: Decoder, settings: Settings, config: EngineConfig, prompts: int) -> Iterator[str]:
    batch = min(config.batch_size or 1, prompts)
    if decoder.shape == PLAIN and type(decoder.verifier) is not Match:
        yield "The verifier has nothing to judge with the drafter 'none'."
    if decoder.shape.coupled and decoder.notes.get("asked_to_couple") and settings.temperature == 0:
        yield "coupled has no effect at temperature 0."
    if decoder.shape.levels == 1 and getattr(decoder.drafter, "min_confidence", None):
        yield "min_confidence has no effect on a tree of one level."
    if decoder.node_budget and decoder.node_budget >= (most := batch * decoder.shape.nodes):
        yield f"node_budget {decoder.node_budget} has no effect, since a batch has at most {most} nodes. Raise nodes."
    if (config.batch_size or 1) > prompts:
        yield f"batch_size {config.batch_size} has no effect beyond the number of prompts, which is {prompts}."
    if config.speculate_up_to and config.speculate_up_to >= batch:
        yield f"speculate_up_to {config.speculate_up_to} has no effect, since at most {batch} requests run at once."
    if decoder.mesh is not None and config.batch_size and batch % decoder.mesh.shape[DATA]:
        yield f"data_parallel {decoder.mesh.shape[DATA]} does not divide a batch of {batch}, so it is not split."


def _of_prompts(target: Target, settings: Settings, config: EngineConfig, prompts: Sequence[Prompt]) -> Iterator[str]:
    tokenizer = target.origin.tokenizer
    if tokenizer and (tokenizer.system, tokenizer.thinking) != (None, None) and all(p.prompt_ids for p in prompts):
        yield "system and thinking have no effect on prompts that are given as token ids."
    if tokenizer and tokenizer.system is not None and any(prompt.system is not None for prompt in prompts):
        yield "system replaces the system messages that the prompts have."
    room = min(config.max_length or target.max_positions, target.max_positions) - settings.max_new_tokens
    if cut := sum(len(encode(target.origin, prompt)) > room for prompt in prompts):
        limit = room + settings.max_new_tokens
        yield f"The limit of {limit} tokens leaves {cut} of {len(prompts)} prompts less room than max_new_tokens."
