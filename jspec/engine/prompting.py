"""From what a caller submits to token ids that can be decoded."""

from collections.abc import Mapping, Sequence

from jspec.common.errors import JspecError, require
from jspec.core.sequences import check_prompt
from jspec.core.settings import Settings
from jspec.data.encoding import PromptLike, encode
from jspec.data.layouts import prompt_from
from jspec.data.prompt import Prompt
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
