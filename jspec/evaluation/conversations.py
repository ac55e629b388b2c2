"""Run multi-turn prompts through an engine."""

import time
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import JspecError
from jspec.core.protocols import SampleKey
from jspec.core.sequences import fitted, length_limit
from jspec.core.settings import Settings
from jspec.data.encoding import encode
from jspec.data.omissions import omissions
from jspec.data.prompt import Prompt, sample_id, sample_key
from jspec.data.tally import Tally
from jspec.engine.engine import Engine
from jspec.engine.prompting import check_request
from jspec.engine.requests import Request, Sample
from jspec.models.target import Target


@dataclass
class Stopwatch:
    seconds: float = 0.0


def key_of(sample: Sample | Request | dict[str, Any]) -> SampleKey:
    """A dict is a stored row about a sample, such as its trace."""
    fields = sample if isinstance(sample, dict) else vars(sample)
    return str(sample_id(fields["id"], fields.get("sample_index", 0))), fields["turn"]


def naming_columns(sample: Sample) -> dict[str, Any]:
    """What a row about `sample` begins with."""
    return {"id": sample.id, "turn": sample.turn, "sample_index": sample.sample_index}


def in_words(id: int | str, sample_index: int) -> str:
    """A prompt's id for a reader, who counts its samples from 1."""
    return f"{id}, sample {sample_index + 1}" if sample_index else str(id)


def all_keys(prompts: Sequence[Prompt]) -> list[SampleKey]:
    """In the order that results have."""
    return [sample_key(prompt, turn) for prompt in prompts for turn in range(prompt.turn_count)]


def longest_turns(target: Target, prompt: Prompt, settings: Settings) -> list[int]:
    """For each turn, about the most tokens that its prompt and reply can reach."""
    bare = (len(encode(target.origin, prompt, [""] * turn)) for turn in range(prompt.turn_count))
    return [length + (turn + 1) * settings.max_new_tokens for turn, length in enumerate(bare)]


def check_prompts(target: Target, prompts: Sequence[Prompt], settings: Settings, max_length: int | None) -> int:
    """Refuse a first turn that cannot run, and return the `max_length` to use."""
    _warn_of_omissions(target, prompts)
    # A reply can grow when its text is tokenised again, so later turns get room to spare.
    spare = 2 * settings.max_new_tokens
    needed = max(longest_turns(target, prompt, settings)[-1] + spare * (prompt.turn_count - 1) for prompt in prompts)
    max_length = length_limit(target.max_positions, max_length, needed)
    for prompt in prompts:
        ids = fitted(encode(target.origin, prompt), settings, max_length)
        check_request(target, ids, settings, max_length, f"Prompt {prompt.id!r}")
    return max_length


def _warn_of_omissions(target: Target, prompts: Sequence[Prompt]) -> None:
    """A prompt that the template shows only in part is still measured, since a server would drop the same parts."""
    tally = Tally()
    for prompt in prompts:
        causes = set[str]()
        for turn in range(bool(prompt.prompt_ids), prompt.turn_count):
            tokenizer, messages = target.origin.require_tokenizer("text"), prompt.messages(["..."] * turn)
            try:
                text = tokenizer.format_quietly(messages, True, prompt.template_options)
                causes |= {one.counted_as for one in omissions(tokenizer, messages, prompt.template_options, text)}
            except JspecError as error:
                raise JspecError(f"Prompt {prompt.id!r}: {error}") from None
        for cause in causes:
            tally.add(cause, f"prompt {prompt.id!r}")
    if tally.counts:
        warn("\n".join(["The target does not see some prompts as they are written.", *tally.lines()]), once=True)


def converse(
    engine: Engine,
    prompts: Sequence[Prompt],
    settings: Settings,
    done: Mapping[SampleKey, Sample],
    traced: Container[SampleKey] = (),
    watch: Stopwatch | None = None,
) -> Iterator[tuple[Sample, Request]]:
    """Yield each turn that is not in `done` as it finishes. A turn after a failed one fails too.

    `watch` runs only while the engine decodes, and not while text is made or the caller has a sample.
    """
    ready: deque[tuple[Prompt, list[Sample]]] = deque((prompt, []) for prompt in prompts)
    running: dict[Request, tuple[Prompt, list[Sample]]] = {}
    while ready or running:
        # Only as many as can run, so that a request's delays are its own and not the queue's.
        while ready and len(running) < (engine.config.batch_size or 1):
            prompt, earlier = ready.popleft()
            while (key := sample_key(prompt, len(earlier))) in done:
                earlier.append(done[key])
            if len(earlier) == prompt.turn_count:
                continue
            request = engine.submit(prompt, settings, earlier=earlier, trace=key in traced)
            running[request] = prompt, earlier
        started = time.perf_counter()
        while running and not any(request.done for request in running):
            engine.step()
        if watch:
            engine.drain()  # Work in flight would go on for free while the watch is stopped.
            watch.seconds += time.perf_counter() - started
        for request in [request for request in running if request.done]:
            prompt, earlier = running.pop(request)
            sample = request.sample(prompt.category)
            ready.appendleft((prompt, [*earlier, sample]))
            yield sample, request
