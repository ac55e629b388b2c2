"""The text that a target would have generated to give a stored reply, under its own chat template."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jspec.common.errors import JspecError
from jspec.data.messages import check_characters
from jspec.data.tally import BadRow
from jspec.models.model import Model
from jspec.models.tokenizer import Message, Options, Tokenizer, assistant

OPEN, CLOSE = "<think>", "</think>"
_INLINE_THOUGHT = re.compile(rf"\s*{OPEN}.*?{CLOSE}\s*|(?:(?!{OPEN}).)*?{CLOSE}\s*", re.DOTALL)
_MARKER = "REPLY-GOES-HERE"


class Exchange(NamedTuple):
    context: str  # What the target is given, as in serving.
    reply: str  # What follows, up to its end token, if the template writes one.
    losses: tuple[str, ...] = ()  # What could not be kept.


def exchange(
    tokenizer: Tokenizer, before: Sequence[Message], reply: Message, options: Options, ends: Sequence[str]
) -> Exchange:
    """`ends` are the texts of the end tokens. It raises `BadRow` for a conversation that the template cannot take."""
    try:
        context = tokenizer.format_quietly(before, True, options)
        text, losses = _reply_text(tokenizer, before, reply, options, context)
    except BadRow:
        raise
    except (JspecError, TypeError) as error:
        raise BadRow("the chat template refuses this conversation", str(error)[:200]) from None
    check_tools_are_shown(before, options, context)
    if options or "tool_calls" in reply:  # Messages were checked when they were read.
        check_characters(context + text, "a tool or an option")
    if any(call["function"]["name"] not in text for call in reply.get("tool_calls", ())):
        raise BadRow("the chat template has no form for tool calls")
    if any(end in reply["content"].rstrip().removesuffix(end) for end in ends):
        losses += ("replies cut at an end token inside their text",)
    if stops := [place + len(end) for end in ends if (place := text.find(end)) >= 0]:
        return Exchange(context, text[: min(stops)], losses)
    words = reply["content"].strip()  # With no end token, what follows the words belongs to the next turn.
    has_words = tokenizer.template and words in text and "tool_calls" not in reply
    return Exchange(context, text[: text.rindex(words) + len(words)] if has_words else text, losses)


def reply_end(target: Model) -> int | None:
    """The token that ends a whole reply."""
    closing = target.tokenizer.turn_end()
    return next(iter(target.end_tokens), None) if closing is None else closing


def check_tools_are_shown(before: Sequence[Message], options: Options, context: str) -> None:
    if any(
        str(tool.get("function", tool).get("name", "")) not in context for tool in (options or {}).get("tools") or ()
    ):
        raise BadRow("the chat template has no form for tool definitions")
    if before[-1]["role"] == "tool":  # A template may quote or escape the answer, but not its first word.
        word = re.search(r"\w+", before[-1]["content"], re.ASCII)
        if word and word[0] not in context:
            raise BadRow("the chat template has no form for a tool's answer")


def _reply_text(
    tokenizer: Tokenizer, before: Sequence[Message], reply: Message, options: Options, context: str
) -> tuple[str, tuple[str, ...]]:
    def rendered(message: Message) -> str:
        return tokenizer.format_quietly([*before, message], False, options)

    inline = _INLINE_THOUGHT.match(reply["content"]) if CLOSE in reply["content"] else None
    answer = reply["content"][inline.end() if inline else 0 :]
    reasoning = reply.get("reasoning_content", "").strip()
    thought = inline[0] if inline else f"{OPEN}\n{reasoning}\n{CLOSE}\n\n" if reasoning else ""
    reasoning = reasoning or thought.replace(OPEN, "").replace(CLOSE, "").strip()
    if tokenizer.template is None:
        return thought + answer, ()
    is_opened, is_closed = context.rstrip().endswith(OPEN), context.rstrip().endswith(CLOSE)

    # Most templates show the last reply just as it was generated.
    if (whole := rendered(reply)).startswith(context):
        text = whole[len(context) :]
        tags_fit = CLOSE in text and not text.lstrip().startswith(OPEN) if is_opened else not (is_closed and inline)
        if tags_fit and reasoning in text:
            return text, ()

    # The others drop its reasoning, or open it otherwise than they open a new reply.
    opening, found, _ = rendered(assistant(_MARKER)).rpartition(_MARKER)
    whole = rendered({key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": answer})
    if not found or not whole.startswith(opening.rstrip()):
        raise BadRow("the chat template does not show where this reply begins")
    text = whole[len(opening.rstrip()) :]
    if is_opened:
        return (thought.lstrip().removeprefix(OPEN).lstrip() if reasoning else f"\n{CLOSE}\n\n") + text.lstrip(), ()
    can_think = inline or OPEN in tokenizer.template or tokenizer.core.token_to_id(OPEN) is not None
    if thought and can_think and not is_closed:
        return thought + text.lstrip(), ()
    lost = ("replies whose reasoning is left out, since the target would write none",) if reasoning else ()
    return text.lstrip() if is_closed else text.removeprefix(context[len(context.rstrip()) :]), lost
