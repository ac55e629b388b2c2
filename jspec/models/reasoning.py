"""How a model marks its reasoning off from its answer, as learnt from its chat template."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jspec.common.errors import JspecError

_QUESTION, _THOUGHT, _ANSWER = "QUESTIONGOESHERE", "THOUGHTGOESHERE", "ANSWERGOESHERE"
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class ReasoningForm:
    opening: str
    closing: str
    channel: str = ""  # What opens the answer even when no reasoning comes before it, as gpt-oss's final channel does.

    def is_open(self, prompt: str) -> bool:
        """Whether a prompt has begun the reasoning for the model, as DeepSeek-R1's does."""
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed(self, prompt: str) -> bool:
        """Whether a prompt has ended the reasoning before it began, which is how templates switch it off."""
        return prompt.rstrip().endswith(self.closing.strip())

    def split(self, prompt: str, reply: str) -> tuple[slice, int]:
        """Where a reply's reasoning lies, and where its answer begins. Both texts show their special tokens.

        A reply that was cut while it reasoned has no answer.
        """
        opening, closing = self.opening.strip(), self.channel or self.closing.strip()
        body = reply.lstrip()
        start = len(reply) - len(body)
        if body.startswith(opening):
            start += len(opening)
        elif not self.is_open(prompt):
            if self.channel and self.channel in reply:
                return slice(0), reply.index(self.channel) + len(self.channel)
            is_heading = _TAG.match(body) and (self.channel or body in opening)  # Of another channel, or cut short.
            return slice(0), len(reply) if is_heading else 0
        first_tag = _TAG.search(self.closing)
        end, answer = reply.find(first_tag[0] if first_tag else closing, start), reply.find(closing, start)
        return slice(start, None if end < 0 else end), len(reply) if answer < 0 else answer + len(closing)


THINK_TAGS = ReasoningForm("<think>\n", "\n</think>\n\n")
Render = Callable[[Sequence[Mapping[str, Any]], bool], str]  # (messages, whether a reply is due) -> their text.


def form_of(template: str, render: Render) -> ReasoningForm | None:
    """None if the template knows of no reasoning."""
    form = _probed(render)
    if "<think>" not in template and "</think>" not in template:
        return form
    # Templates differ in the spaces around the closing tag.
    return replace(THINK_TAGS, closing=form.closing) if form and form.closing.strip() == "</think>" else THINK_TAGS


def _probed(render: Render) -> ReasoningForm | None:
    call = {"id": "123456789", "type": "function", "function": {"name": _ANSWER, "arguments": {}}}
    # Some templates show reasoning only in front of a tool call.
    for reply in ({"content": _ANSWER}, {"content": "", "tool_calls": [call]}):
        with contextlib.suppress(JspecError):
            if form := _form_around(reply, render):
                return form
    return None


def _form_around(reply: Mapping[str, Any], render: Render) -> ReasoningForm | None:
    def up_to_answer(*replies: Mapping[str, Any]) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *({"role": "assistant", **one} for one in replies)]
        return render(messages, not replies).partition(_QUESTION)[2].partition(_ANSWER)[0]

    prompt, plain = up_to_answer(), up_to_answer(reply)
    before, found, closing = up_to_answer({**reply, "reasoning_content": _THOUGHT}).partition(_THOUGHT)
    if not (found and closing.strip() and (tags := list(_TAG.finditer(before)))):
        return None
    opening = before[len(prompt) :] if before.startswith(prompt) else ""
    opening = opening if opening.strip() else before[tags[-1].start() :]
    channel = plain[len(prompt) :] if plain.startswith(prompt) else ""
    if "tool_calls" in reply:
        return ReasoningForm(opening, closing.removesuffix(channel))
    is_channel = closing.endswith(channel) and opening.strip() not in channel
    return ReasoningForm(opening, closing, channel.strip() if is_channel else "")
