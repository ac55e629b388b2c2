"""The text that a target would have generated to give a stored reply. What its template refuses is a `BadRow`."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jspec.common.errors import JspecError
from jspec.data.messages import check_characters
from jspec.data.omissions import Omission, missing_parts, omissions
from jspec.data.tally import BadRow
from jspec.models.origin import Origin
from jspec.models.reasoning import THINK_TAGS
from jspec.models.text_limits import TOO_LONG, is_too_long
from jspec.models.tokenizer import Message, Tokenizer, Variables, assistant

_OPEN, _CLOSE = "<think>", "</think>"
_INLINE_THOUGHT = re.compile(rf"\s*{_OPEN}.*?{_CLOSE}\s*|(?:(?!{_OPEN}).)*?{_CLOSE}\s*", re.DOTALL)
_HISTORY_ENDS, _REPLY = "HISTORYENDSHERE", "REPLYGOESHERE"

Omissions = tuple[Omission, ...]


class Exchange(NamedTuple):
    context: str
    reply: str  # What follows, up to its end token, if the template writes one.
    losses: tuple[str, ...] = ()  # What could not be kept of the reply.
    omitted: Omissions = ()


@contextlib.contextmanager
def _as_bad_row() -> Iterator[None]:
    try:
        yield
    except BadRow:
        raise
    except JspecError as error:
        raise BadRow("the chat template refuses this conversation", str(error)[:200]) from None


@_as_bad_row()
def context_of(tokenizer: Tokenizer, before: Sequence[Message], variables: Variables) -> tuple[str, Omissions]:
    """The text that the target is given, as in serving, and what that lacks."""
    text = tokenizer.format_quietly(before, True, variables)
    omitted = _require_needed(tuple(omissions(tokenizer, before, variables, text)))
    if is_too_long([text]):
        raise BadRow(f"the conversation {TOO_LONG}")
    check_characters(text, "a message, a tool or an option")
    return text, omitted


@_as_bad_row()
def exchange(
    tokenizer: Tokenizer, before: Sequence[Message], reply: Message, variables: Variables, ends: Sequence[str]
) -> Exchange:
    """`ends` are the texts of the end tokens."""
    *before, reply = (in_own_form(tokenizer, message) for message in (*before, reply))
    context, omitted = context_of(tokenizer, before, variables)
    if "tool_calls" in reply:
        omitted += _require_needed(missing_parts(tokenizer, [*before, reply], variables))
    text, losses = _reply_text(tokenizer, before, reply, variables, context)
    check_characters(text, "a reply")
    if any(end in reply["content"].rstrip().removesuffix(end) for end in ends):
        losses += ("replies cut at an end token inside their text",)
    if stops := [place + len(end) for end in ends if (place := text.find(end)) >= 0]:
        return Exchange(context, text[: min(stops)], losses, omitted)
    words = reply["content"].strip()  # With no end token, what follows the words belongs to the next turn.
    has_words = tokenizer.template and words and words in text and "tool_calls" not in reply
    return Exchange(context, text[: text.rindex(words) + len(words)] if has_words else text, losses, omitted)


def reply_end(origin: Origin, calls_tools: bool = False) -> int | None:
    """The token that ends a whole reply. One that calls tools may end otherwise."""
    tokenizer = origin.require_tokenizer("text")
    closing = tokenizer.call_end() if calls_tools else None
    closing = tokenizer.turn_end() if closing is None else closing
    return next(iter(origin.end_tokens), None) if closing is None else closing


def in_own_form(tokenizer: Tokenizer, message: Message) -> Message:
    """Data sets put reasoning in `<think>` tags, which are mere text to a target that marks it otherwise."""
    if message["role"] != "assistant" or (tokenizer.reasoning or THINK_TAGS).opening == THINK_TAGS.opening:
        return message
    _, reasoning, answer = _parts_of(message)
    return {**message, "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})


def _parts_of(reply: Message) -> tuple[str, str, str]:
    """The tagged reasoning that its content begins with, if any; its reasoning alone; and its answer."""
    found = _INLINE_THOUGHT.match(reply["content"]) if _CLOSE in reply["content"] else None
    inline = found[0] if found else ""
    reasoning = reply.get("reasoning_content", "").strip() or inline.replace(_OPEN, "").replace(_CLOSE, "").strip()
    return inline, reasoning, reply["content"][len(inline) :]


def _require_needed(omitted: Omissions) -> Omissions:
    if needed := next((one for one in omitted if one.is_needed), None):
        raise BadRow(needed.cause)
    return omitted


def _reply_text(
    tokenizer: Tokenizer, before: Sequence[Message], reply: Message, variables: Variables, context: str
) -> tuple[str, tuple[str, ...]]:
    def after_history(*replies: Message) -> str:
        """Adding a reply can change how earlier turns are shown, as when gpt-oss drops their reasoning."""
        last = {**before[-1], "content": before[-1]["content"] + _HISTORY_ENDS}
        text = tokenizer.format_quietly([*before[:-1], last, *replies], not replies, variables)
        return text.rpartition(_HISTORY_ENDS)[2]

    def as_shown(message: Message) -> str | None:
        """None if the template opens a stored reply otherwise than a new one."""
        if (whole := tokenizer.format_quietly([*before, message], False, variables)).startswith(context):
            return whole[len(context) :]
        prompt, whole = after_history(), after_history(message)
        return whole[len(prompt) :] if whole.startswith(prompt) else None

    form = tokenizer.reasoning or THINK_TAGS
    opening, closing = form.opening.strip(), form.closing.strip()
    inline, reasoning, answer = _parts_of(reply)
    thought = inline or (f"{form.opening}{reasoning}{form.closing}" if reasoning else "")
    if tokenizer.template is None:
        return thought + answer, ()
    is_open, is_closed = form.is_open(context), form.is_closed(context)

    # Most templates show the last reply just as it was generated.
    if (text := as_shown(reply)) is not None:
        tags_fit = closing in text and not text.lstrip().startswith(opening) if is_open else not (is_closed and inline)
        if tags_fit and reasoning in text:
            return text, ()

    # The others drop its reasoning, or open it otherwise than they open a new reply.
    start, found, _ = after_history(assistant(_REPLY)).rpartition(_REPLY)
    bare = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": answer}
    whole, start = after_history(bare), start.rstrip()
    if "tool_calls" in reply and not whole.startswith(start):
        start = after_history().rstrip().removesuffix(closing).rstrip().removesuffix(opening).rstrip()
    if not found or not whole.startswith(start):
        raise BadRow("the chat template does not show where this reply begins")
    text = whole[len(start) :]
    if is_open:
        return (thought.lstrip().removeprefix(opening).lstrip() if reasoning else form.closing) + text.lstrip(), ()
    if thought and (inline or tokenizer.reasoning) and not is_closed:
        return thought + text.lstrip(), ()
    lost = ("replies whose reasoning is left out, since the target would write none",) if reasoning else ()
    return text.lstrip() if is_closed else text.removeprefix(context[len(context.rstrip()) :]), lost
