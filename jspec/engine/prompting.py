"""From the prompts that a caller gives to token ids, and to a batch that can be decoded."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jspec.common.errors import JspecError, require
from jspec.core.sequences import Sequences, check_prompt, fitted, length_limit
from jspec.core.settings import Settings
from jspec.data.encoding import PromptLike, encode
from jspec.data.layouts import prompt_from
from jspec.data.prompt import Prompt, sample_id
from jspec.decode import Decoder, State, allocate
from jspec.engine.requests import Sample
from jspec.models.target import Target


def turn_count(prompt: PromptLike) -> int:
    """How many replies it asks for. One that cannot be read counts as 1, and fails when it is submitted."""
    try:
        prompt = prompt_from(prompt, 0) if isinstance(prompt, Mapping) else prompt
    except JspecError:
        return 1
    return prompt.turn_count if isinstance(prompt, Prompt) else 1


def next_turn_ids(target: Target, prompt: PromptLike, earlier: Sequence[Sample]) -> list[int]:
    """What the target is given after these samples of its own. Its template decides whether their reasoning stays."""
    if not earlier:
        return encode(target.origin, prompt)
    require(len(earlier) < turn_count(prompt), f"The prompt has no turn after these {len(earlier)}.")
    require(earlier[-1].ok, "An earlier turn failed.")
    tokenizer = target.origin.require_tokenizer("text")
    replies = [tokenizer.reply_in(one.prompt_ids, one.token_ids, one.text) for one in earlier]
    return encode(target.origin, prompt, replies)


def check_request(target: Target, ids: Sequence[int], settings: Settings, max_length: int, name: str) -> None:
    check_prompt(ids, settings, target.vocab_size, max_length, name)
    if settings.stop:
        target.origin.require_tokenizer("a stop string")


def start(decoder: Decoder, prompts: Sequence[PromptLike], settings: Settings, max_length: int | None = None) -> State:
    """Allocate a batch.

    Args:
        decoder: The method and its weights.
        prompts: One for each row, in any form that `Engine.submit` takes. Of several turns, this is the first. Row i
            has the sample id i, unless it is a `Prompt` with its own.
        settings: Sampling and stopping, for all rows.
        max_length: The longest prompt plus output. The default fits the prompts.

    Returns:
        A state that is ready for `prefill`.
    """
    target = decoder.target
    require(not isinstance(prompts, str) and len(prompts), "start takes a list of one or more prompts.")
    encoded = [encode(target.origin, prompt) for prompt in prompts]
    max_length = length_limit(target.max_positions, max_length, max(map(len, encoded)) + settings.max_new_tokens)
    settings = settings.ending_with(target.end_tokens)
    rows = []
    for index, (prompt, whole) in enumerate(zip(prompts, encoded, strict=True)):
        id, ids = prompt.id if isinstance(prompt, Prompt) else index, fitted(whole, settings, max_length)
        check_prompt(ids, settings, target.vocab_size, max_length, f"Prompt {id!r}")
        noise_id = sample_id(id, prompt.sample_index) if isinstance(prompt, Prompt) else id
        rows.append(Sequences.of(ids, settings, max_length, noise_id, turn=0))
    return allocate(decoder, jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows))
