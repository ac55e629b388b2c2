"""From one row to its samples. Every context is what the target would be given when serving."""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from jspec.common.errors import require
from jspec.core.settings import Settings
from jspec.corpus.config import CorpusConfig
from jspec.data.messages import is_empty
from jspec.data.omissions import Omission
from jspec.data.prompt import Prompt, sample_count, sample_id
from jspec.data.replies import Exchange, context_of, exchange, in_own_form, reply_end
from jspec.data.sample import CorpusSample, prompt_digest
from jspec.data.segments import Ids, SegmentEncoder
from jspec.data.tally import FAILED, BadRow, BadRows, Tally
from jspec.data.turn import Reply, Turn
from jspec.evaluation.metrics import LOOP_TOKENS, length_before_loop
from jspec.models.outline import Outline
from jspec.models.tokenizer import Message, user

_MAX_USER_TOKENS = 96
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 2_000_000  # Tokenised together.
_BATCHES_AHEAD = 2

Source = tuple[int, str, Prompt | None]  # An index, a place for messages, and a prompt. None is the target's own.


class _NoReply(Exception):
    """A request failed."""


@dataclass
class Written:
    """The samples of one row so far, and what was left out of it."""

    place: str
    prompt_hash: str = ""
    samples: list[CorpusSample] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)

    def count(self, cause: str, times: int = 1) -> None:
        self.tally.add(cause, self.place, times)

    def count_omissions(self, omitted: Iterable[Omission]) -> None:
        """Once for the row, though each of its turns may show the same."""
        for one in omitted:
            self.count(one.counted_as, one.counted_as not in self.tally.counts)

    def add_turn(self, context: Ids, reply: Ids) -> None:
        """A turn joins the last sample if its context begins with that. A template may have rewritten the history."""
        ids, spans = np.concatenate([context, reply], dtype=np.int32), ((len(context), len(context) + len(reply)),)
        if self.samples and np.array_equal(before := self.samples[-1].token_ids, ids[: len(context)][: len(before)]):
            spans = self.samples.pop().spans + spans  # type: ignore[assignment]
        self.samples.append(CorpusSample(ids, spans, self.prompt_hash))


Writer = Generator[Turn, Reply, Written]  # It yields what it wants generated, and is sent the reply.


class Conversations:
    def __init__(self, target: Outline, config: CorpusConfig, bad_rows: BadRows = "refuse"):
        self.target, self.config, self._bad_rows = target, config.for_target(target), bad_rows
        self.max_length = min(self.config.max_length or 0, target.max_positions)
        self.settings = self.config.settings()

    @functools.cached_property
    def _user_ends(self) -> tuple[int, ...] | None:
        """What ends a user's turn, if the target's own end tokens do not."""
        closing, ends = self.target.tokenizer.user_end(), self.target.end_tokens
        return None if closing is None or closing in ends else (closing, *ends)

    @functools.cached_property
    def _reply_ends(self) -> dict[bool, int | None]:
        """By whether the reply calls tools."""
        return {calls: reply_end(self.target.origin, calls) for calls in (False, True)}

    @functools.cached_property
    def user_opening(self) -> list[int]:
        """The ids after which a user's message begins."""
        origin, marker = self.target.origin, "MESSAGE-GOES-HERE"
        tokenizer = origin.require_tokenizer("writing its own prompts")
        require(tokenizer.template, f"{origin.name} has no chat template to write prompts with. Give prompts.")
        return tokenizer.encode(tokenizer.format([user(marker)]).partition(marker)[0])

    def writers(self, sources: Iterable[Source]) -> Iterator[tuple[int, Writer]]:
        """Stored text is tokenised in threads, a batch at a time, while this one formats and hands out the others."""
        tokenizer, sources = self.target.origin.tokenizer, iter(sources)
        with ThreadPoolExecutor(_BATCHES_AHEAD) as pool:
            ahead: deque[tuple[Future | None, list[tuple[int, Writer]]]] = deque()
            while True:
                encoder = SegmentEncoder(tokenizer, self.target.end_tokens) if tokenizer else None
                writers, chats, documents = self._next_batch(sources, encoder)
                if writers:
                    ahead.append((pool.submit(encoder.learn, chats, documents) if encoder else None, writers))
                while len(ahead) > (_BATCHES_AHEAD if writers else 0):
                    tokenising, ready = ahead.popleft()
                    if tokenising:
                        tokenising.result()
                    yield from ready
                if not writers:
                    return

    def _next_batch(
        self, sources: Iterator[Source], encoder: SegmentEncoder | None
    ) -> tuple[list[tuple[int, Writer]], list[str], list[str]]:
        """Some writers, with the formatted chats and the documents that they will ask `encoder` for."""
        writers, chats, documents, size = [], list[str](), list[str](), 0
        for index, place, prompt in itertools.islice(sources, _BATCH_ROWS):
            kept: list[Exchange] | BadRow
            try:
                kept = self._kept_turns(prompt, encoder.end_texts if encoder else ())
                chats += [text for one in kept for text in (one.context, one.context + one.reply)]
                size += sum(len(one.context) + len(one.reply) for one in kept)
            except BadRow as fault:
                kept = fault
            if prompt and prompt.is_document:
                documents.append(prompt.turns[0])
                size += len(prompt.turns[0])
            writers.append((index, _unless_it_fails(self._write((index, place, prompt), kept, encoder), place)))
            if size > _BATCH_CHARACTERS:
                break
        return writers, chats, documents

    def _kept_turns(self, prompt: Prompt | None, ends: Sequence[str]) -> list[Exchange]:
        if prompt is None or not self.config.keep_replies or not (replies := prompt.answers):
            return []
        tokenizer, variables, kept = self.target.tokenizer, prompt.template_options, []
        for turn, reply in enumerate(replies):
            if prompt.uses_tools and is_empty(reply):
                break
            before = prompt.messages(replies[:turn]) or [user("a")]
            kept.append(exchange(tokenizer, before, reply, variables, ends))
            if len(kept[-1].context) > 64 * self.max_length:  # Surely past the limit, as all later turns are.
                break
        return kept

    def _write(self, source: Source, kept: list[Exchange] | BadRow, encoder: SegmentEncoder | None) -> Writer:
        index, place, prompt = source
        number, sample_index = divmod(index, sample_count(self.config.samples))
        written = Written(place)
        if prompt is None:
            settings = Settings(
                temperature=1.0, seed=self.config.seed, max_new_tokens=_MAX_USER_TOKENS, end_tokens=self._user_ends
            )
            asked = yield from _reply_to(Turn(number, -1, self.user_opening, settings))
            if asked.was_cut or not asked.message["content"].strip():
                written.count("of the target's own prompts left out: empty or too long")
                return written
            prompt = Prompt(number, (asked.message["content"].strip(),))
        given = prompt.labelled[0] if prompt.labelled else prompt.prompt_ids or (0,)
        written.prompt_hash = prompt_digest(prompt.turns[0] if prompt.turns else given)
        try:
            if isinstance(kept, BadRow):
                raise kept
            if not 0 <= min(given) <= max(given) < self.target.vocab_size:
                raise BadRow("a token id is not in the target's vocabulary", f"it has {self.target.vocab_size} tokens")
            if prompt.labelled or prompt.is_document:
                self._add_whole(written, prompt, encoder)
            elif self._add_kept(written, prompt, kept, encoder):
                replies = [in_own_form(self.target.tokenizer, one) for one in prompt.answers[: len(kept)]]
                yield from self._add_generated(written, sample_id(number, sample_index), prompt, replies)
        except BadRow as fault:
            written = Written(place)
            written.tally.reject(fault, place, self._bad_rows)
        return written

    def _add_whole(self, written: Written, prompt: Prompt, encoder: SegmentEncoder | None) -> None:
        if prompt.labelled:
            ids, mask = np.array(prompt.labelled[0], np.int32), np.array(prompt.labelled[1])
            written.count("tokenised rows cut at max_length", len(ids) > self.max_length)
            ids, mask = ids[: self.max_length], mask[: self.max_length]
        else:
            tokenizer = self.target.tokenizer
            assert encoder is not None
            end = next(iter(self.target.end_tokens), None) if tokenizer.end_token is None else tokenizer.end_token
            ids = np.array(encoder.ended(encoder.encode(prompt.turns[0], is_plain=True), end), np.int32)
            mask = np.ones(len(ids), bool)
            written.count("documents split at max_length", len(ids) > self.max_length)
        for start in range(0, len(ids), self.max_length):
            part = slice(start, start + self.max_length)
            # Nothing comes before a sample's first token, so it cannot be predicted.
            bounds = np.flatnonzero(np.diff(np.r_[False, mask[part][1:], False])) + 1
            if spans := tuple(map(tuple, bounds.reshape(-1, 2).tolist())):
                written.samples.append(CorpusSample(ids[part], spans, written.prompt_hash))  # type: ignore[arg-type]
        written.count("rows left out: no supervised token lies within max_length", not written.samples)

    def _has_room(self, written: Written, context: Ids, turns_left: int) -> bool:
        if len(context) >= self.max_length:
            written.count("replies left out: what comes before them fills max_length", turns_left)
        return len(context) < self.max_length

    def _add_kept(self, written: Written, prompt: Prompt, kept: list[Exchange], encoder: SegmentEncoder | None) -> bool:
        """Returns whether more turns may follow."""
        replies = prompt.answers
        for turn, (text, said, losses, omitted) in enumerate(kept):
            assert encoder is not None
            context = prompt.prompt_ids if prompt.prompt_ids and not turn else encoder.encode(text)
            if not self._has_room(written, context, prompt.turn_count - turn):
                return False
            end, room = self._reply_ends["tool_calls" in replies[turn]], self.max_length - len(context)
            reply = encoder.ended(encoder.continuation(text, said), end)
            written.count_omissions(omitted)
            for loss in losses:
                written.count(loss)
            written.count("replies cut at max_length", len(reply) > room)
            written.add_turn(context, reply[:room])
        ends_early = self.config.keep_replies and len(kept) < len(replies)
        written.count("conversations ended at an empty turn after a tool's result", ends_early)
        return not ends_early

    def _add_generated(
        self, written: Written, id: int | str, prompt: Prompt, replies: list[Message]
    ) -> Generator[Turn, Reply, None]:
        for turn in range(len(replies), prompt.turn_count):
            messages = None if prompt.prompt_ids and not turn else prompt.messages(replies)
            context = self._context(written, prompt, messages)
            if not self._has_room(written, context, prompt.turn_count - turn):
                return
            room = self.max_length - len(context)
            settings = replace(self.settings, max_new_tokens=min(self.settings.max_new_tokens, room))
            reply = yield from _reply_to(Turn(id, turn, context, settings, messages, prompt.template_options))
            ids = reply.ids[:room]
            written.count("replies written by the target, since the row has none", self.config.keep_replies)
            # What comes before a loop is sound text, which took as long to write as any other.
            sound = length_before_loop(ids) if self.config.loop_filter else len(ids)
            if sound == len(ids) > 0:
                limit = "max_new_tokens" if self.settings.max_new_tokens <= room else "max_length"
                written.count(f"replies cut at {limit}", reply.was_cut or len(reply.ids) > room)
                written.add_turn(context, ids)
                replies = [*replies, reply.message]
                continue
            elif sound >= LOOP_TOKENS:
                written.count("replies cut where they began to loop")
                written.add_turn(context, ids[:sound])
            else:
                written.count("replies left out: empty, or looping from the start")
            written.count("replies left out: an earlier one looped or was empty", prompt.turn_count - turn - 1)
            return

    def _context(self, written: Written, prompt: Prompt, messages: list[Message] | None) -> list[int]:
        if messages is None:
            return list(prompt.prompt_ids or ())
        text, omitted = context_of(self.target.tokenizer, messages, prompt.template_options)
        written.count_omissions(omitted)
        return self.target.tokenizer.encode(text)


def _reply_to(turn: Turn) -> Generator[Turn, Reply, Reply]:
    if (reply := (yield turn)).failure:
        raise _NoReply(reply.failure)
    return reply


def _unless_it_fails(writer: Writer, place: str) -> Writer:
    """A row with a failed request gives no sample at all, so that a later run can write the whole of it."""
    try:
        return (yield from writer)
    except _NoReply as cause:
        return Written(place, tally=Tally({FAILED: (1, f"{place} ({cause})")}))
