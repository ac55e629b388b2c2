"""A request's life on the host, and the sample that it ends as."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from jspec.core.protocols import SampleKey
from jspec.core.settings import Settings
from jspec.data.prompt import sample_key
from jspec.models.text_stream import TextStream
from jspec.models.tokenizer import Tokenizer
from jspec.storage.identity import without

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclass(frozen=True)
class Sample:
    """One turn's result: a row of samples.jsonl."""

    id: int | str
    """The prompt's id."""
    turn: int
    """Which turn of the conversation, from 0."""
    category: str | None
    """The prompt's category."""
    prompt_ids: list[int]
    """The tokens that the target was given."""
    token_ids: list[int]
    """The new tokens, with the end token if there was one."""
    text: str | None
    """Their text. None if the target has no tokenizer."""
    finish_reason: FinishReason
    """"stop", "length", "error" or "cancelled"."""
    rounds: list[int]
    """Tokens emitted by each round. The first token of all comes from prefill, and is in no round."""
    text_ends: list[int] | None = None
    """How much of `text` stood after prefill and after each round."""
    logprobs: list[float] | None = None
    """The target's raw log-probability of each token, if that was asked for or the verifier is lossy."""
    error: str | None = None
    """Why it failed."""
    same_as_plain: bool | None = None
    """Whether plain decoding gave the same tokens, if that was run."""
    experts: list[float] | None = None
    """If the target has experts, how many distinct ones each round used in a layer, on average. A replay has none."""
    truncated: int | None = None
    """The tokens that were cut from the prompt, if any were."""
    score: float | None = None
    """What a scorer gave it."""
    plain_score: float | None = None
    """What the scorer gave plain decoding's output, if that was run."""
    plain_log_likelihood: float | None = None
    """The mean of `logprobs` in plain decoding's output, if that was run."""
    round_count: int | None = None
    """The number of rounds, from a server that does not report the length of each. `rounds` is then empty."""
    token_ends: list[int] | None = None
    """How much of `text` stood after each token. Only a server's samples have it."""
    sample_index: int = 0
    """Which of its prompt's samples it is, from 0."""
    sampled_logprobs: list[float] | None = None
    """If the settings ask for `logprobs`, those under the distribution that was sampled: after the penalty,
    temperature, top-k and top-p."""
    versions: list[int] | None = field(default=None, compare=False)
    """For each token, the engine's `version` when it was drawn."""
    nodes: list[int] | None = field(default=None, compare=False)
    """The nodes that the target verified in each round, root included. A server does not report them."""

    @property
    def ok(self) -> bool:
        """Whether it finished by stop or length."""
        return self.finish_reason in ("stop", "length")

    def pieces(self) -> list[str]:
        """What prefill and each round added: text, or ids if there is no tokenizer."""
        if self.text is not None and self.text_ends is not None:
            return [self.text[start:end] for start, end in itertools.pairwise([0, *self.text_ends])]
        ends = itertools.accumulate([0, 1, *self.rounds])
        return ["".join(f"{token} " for token in self.token_ids[start:end]) for start, end in itertools.pairwise(ends)]

    def to_json(self) -> dict[str, Any]:
        """Its row of samples.jsonl."""
        optional = {item.name for item in fields(self) if item.default is None}
        row = {key: value for key, value in vars(self).items() if value is not None or key not in optional}
        return row if any(self.versions or ()) else without(row, "versions")

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Sample":
        """The sample in a `row` of samples.jsonl."""
        sample = cls(**{item.name: row[item.name] for item in fields(cls) if item.name in row})
        return sample if sample.versions else replace(sample, versions=[0] * len(sample.token_ids))


@dataclass(frozen=True)
class RequestStats:
    """Seconds, measured on the host. None where the request did not get that far."""

    queue_seconds: float | None
    first_token_seconds: float | None
    seconds_per_token: float | None
    acceptance_length: float | None


@dataclass(eq=False)
class Request:
    """What `Engine.submit` returns. Its lists grow as the engine steps."""

    id: int | str
    """With the seed, the turn and `sample_index`, it fixes the random numbers."""
    turn: int
    """Which turn of a conversation."""
    prompt_ids: list[int]
    """The prompt's tokens."""
    settings: Settings
    """Its sampling and stopping."""
    limit: int
    """The most new tokens that the settings and the cache allow."""
    tokenizer: Tokenizer | None = field(repr=False)
    """The target's."""
    trace: list[dict[str, Any]] | None = field(default=None, repr=False)
    """Each round's tree, if it was asked for."""
    token_ids: list[int] = field(default_factory=list)
    """The new tokens so far."""
    logprobs: list[float] = field(default_factory=list)
    """Their raw log-probabilities, if the settings ask."""
    rounds: list[int] = field(default_factory=list)
    """Tokens emitted by each round so far."""
    finish_reason: FinishReason | None = None
    """As in `Sample`. None while it runs."""
    error: str | None = None
    """Why it failed."""
    times: dict[str, float] = field(default_factory=lambda: {"submitted": time.perf_counter()}, repr=False)
    """When it was submitted, started, gave its first token and finished, by `time.perf_counter`."""
    experts: list[float] = field(default_factory=list)
    """As in `Sample`, for each round so far."""
    truncated: int = 0
    """The tokens that were cut from the prompt."""
    sample_index: int = 0
    """Which of its prompt's samples it is."""
    sampled_logprobs: list[float] = field(default_factory=list)
    """As in `Sample`, for each token so far."""
    nodes: list[int] = field(default_factory=list)
    """As in `Sample`, for each round so far."""
    versions: list[int] = field(default_factory=list)
    """As in `Sample`, for each token so far."""

    def __post_init__(self) -> None:
        self._restart_text()

    def _restart_text(self) -> None:
        stream = None if self.tokenizer is None else TextStream(self.tokenizer, self.settings.stop)
        if stream is not None:
            for token in self.token_ids:
                stream.add(token)
        self._stream = stream

    @property
    def done(self) -> bool:
        """Whether it has finished."""
        return self.finish_reason is not None

    @property
    def key(self) -> SampleKey:
        """For the engine: the id and the turn that its random numbers come from, and that a recording knows it by."""
        return sample_key(self, self.turn)

    def extend(
        self, tokens: list[int], logprobs: list[float], sampled_logprobs: Sequence[float] = (), version: int = 0
    ) -> None:
        """For the engine: take one pass's `tokens`, up to the one that completes a stop string, with their `logprobs`,
        their `sampled_logprobs` and the `version` of the weights.
        """
        before, stopped = len(self.token_ids), False
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            if self._stream is not None:
                self._stream.add(token)
                if stopped := self._stream.stopped:
                    break
        taken = len(self.token_ids) - before
        self.sampled_logprobs += sampled_logprobs[:taken]
        self.versions += [version] * taken
        if before:
            self.rounds.append(taken)
        self.mark("first_token")
        if stopped or self.token_ids[-1] in (self.settings.end_tokens or ()):
            self.finish("stop")
        elif len(self.token_ids) >= self.limit:
            self.finish("length")

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """For the engine: end it for a `reason`, with an `error` message if it failed."""
        if self._stream is not None:
            self._stream.close()
        self.mark("finished")
        self.error, self.finish_reason = error, reason

    def mark(self, event: str) -> None:
        """For the engine: note the time of an `event`."""
        self.times.setdefault(event, time.perf_counter())

    def progress(self) -> list[int]:
        """For the engine: how far it has got, for `rewind`."""
        return [len(entries) for entries in self._growing_lists()]

    def rewind(self, progress: list[int]) -> None:
        """For the engine: go back to an earlier `progress`, at which it was still running."""
        self.finish_reason = None
        for entries, length in zip(self._growing_lists(), progress, strict=True):
            del entries[length:]
        self._restart_text()

    def _growing_lists(self) -> list[list[Any]]:
        by_token: list[list[Any]] = [self.token_ids, self.logprobs, self.sampled_logprobs, self.versions]
        return [*by_token, self.rounds, self.nodes, self.experts, self.trace or []]

    @property
    def text_by_token(self) -> list[str]:
        """What `text` gained with each token, which may be nothing, and then at the end."""
        return [] if self._stream is None else self._stream.pieces

    @property
    def text(self) -> str:
        """The text that is certain so far: it only ever grows."""
        return "".join(self.text_by_token)

    @property
    def raw_text(self) -> str:
        """`text` with its special tokens shown. Some models mark their reasoning with those."""
        return "" if self._stream is None else self._stream.with_special_tokens()

    def sample(self, category: str | None = None) -> Sample:
        """The finished request as a `Sample`, in this `category`."""
        if self.finish_reason is None:
            raise RuntimeError("The request is still running. Step the engine until it is done.")
        text = None if self.tokenizer is None else self.text
        logprobs, sampled = (self.logprobs, self.sampled_logprobs) if self.settings.logprobs else (None, None)
        return Sample(
            self.id, self.turn, category, self.prompt_ids, self.token_ids, text, self.finish_reason, self.rounds,
            None if text is None else self._text_ends(text), logprobs, self.error,
            experts=self.experts or None, truncated=self.truncated or None, sample_index=self.sample_index,
            sampled_logprobs=sampled, versions=self.versions, nodes=self.nodes or None,
        )  # fmt: skip

    def _text_ends(self, text: str) -> list[int]:
        if self._stream is None or not self.token_ids:
            return []
        last_tokens = list(itertools.accumulate([0, *self.rounds]))[:-1]
        return [*(min(self._stream.ends[last], len(text)) for last in last_tokens), len(text)]

    def stats(self) -> RequestStats:
        """Its queueing time, time to first token, time per token and acceptance length."""

        def between(start: str, end: str) -> float | None:
            return self.times[end] - self.times[start] if start in self.times and end in self.times else None

        decoding = between("first_token", "finished")
        return RequestStats(
            between("submitted", "started"),
            between("submitted", "first_token"),
            decoding / sum(self.rounds) if decoding is not None and self.rounds else None,
            sum(self.rounds) / len(self.rounds) if self.rounds else None,
        )
