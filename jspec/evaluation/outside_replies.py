"""The replies of a target that runs outside jspec, as the samples of a recording."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jspec.common.errors import require
from jspec.core.protocols import SampleKey
from jspec.core.sequences import fitted
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt, sample_key
from jspec.decode import Decoder
from jspec.engine.prompting import next_turn_ids
from jspec.engine.requests import Sample
from jspec.evaluation.replay import recorded_taps
from jspec.hidden_states.checks import check_source
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.opening import open_source
from jspec.hidden_states.outside import OutsideSource
from jspec.storage.identity import options_of, without

# A source obeys these, or they leave a greedy reply as it is. Any other is refused, so that a new one is never ignored.
_OBEYED_SETTINGS = ("max_new_tokens", "end_tokens", "truncate", "logprobs", "seed", "top_k", "top_p")


def source_for_replay(
    config: HiddenStatesConfig | Any, decoder: Decoder, settings: Settings, replay: bool
) -> tuple[OutsideSource | None, Decoder]:
    """The source that `config` or a string names, if any, and the decoder with that source's target."""
    config = config if isinstance(config, HiddenStatesConfig) else HiddenStatesConfig(config and str(config))
    if config.hidden_states is None:
        return None, decoder
    require(replay, "hidden_states is only used with replay, since a live run needs the target's layers.")
    require(
        decoder.logits_function is None,
        "With hidden_states, another program writes the replies. Leave out logits_function.",
    )
    for name, value in without(options_of(settings), *_OBEYED_SETTINGS).items():
        require(
            value == getattr(type(settings), name),
            f"With hidden_states, replies are greedy, and end only at an end token or a limit. Leave out {name}.",
        )
    source = open_source(config, decoder.target, recorded_taps(decoder))
    return source, decoder.replace(target=source.target)


def replies_from(
    source: OutsideSource, prompts: Sequence[Prompt], settings: Settings, max_length: int,
    done: Mapping[SampleKey, Sample],
) -> Generator[Sample, None, None]:  # fmt: skip
    """Each turn that is not in `done`: all first turns, then all second turns. The source is checked on the first."""
    target, done, is_checked = source.target, dict(done), False
    settings = settings.ending_with(target.end_tokens)
    for turn in range(max(prompt.turn_count for prompt in prompts)):
        asked = []
        for prompt in (one for one in prompts if turn < one.turn_count and sample_key(one, turn) not in done):
            whole = next_turn_ids(target, prompt, [done[sample_key(prompt, earlier)] for earlier in range(turn)])
            ids = fitted(whole, settings, max_length)
            require(
                len(ids) < max_length,
                f"Turn {turn} of prompt {prompt.id!r} has {len(ids)} tokens, and the limit is {max_length}. Set "
                "truncate, or raise max_length.",
            )
            asked.append(Sample(prompt.id, turn, prompt.category, ids, [], None, "length", []))
            asked[-1] = replace(asked[-1], truncated=len(whole) - len(ids) or None, sample_index=prompt.sample_index)
        limits = [min(settings.max_new_tokens, max_length - len(sample.prompt_ids)) for sample in asked]
        wanted = [(one.prompt_ids, replace(settings, max_new_tokens=n)) for one, n in zip(asked, limits, strict=True)]
        for sample, reply in zip(asked, source.replies(wanted), strict=True):
            if not is_checked:
                check_source(source, [(sample.prompt_ids + reply, len(sample.prompt_ids))])
                is_checked = True
            has_ended, tokenizer = reply[-1] in (settings.end_tokens or ()), target.origin.tokenizer
            text = tokenizer.decode_output(reply) if tokenizer else None
            finished = replace(sample, token_ids=reply, text=text, finish_reason="stop" if has_ended else "length")
            done[sample_key(sample, turn)] = finished
            yield finished
