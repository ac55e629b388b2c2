"""Stream a reply with its reasoning told apart from the rest."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from jspec.engine.requests import Request
from jspec.models.tokenizer import Tokenizer

Part = Literal["reasoning", "answer"]
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_LONGEST_TAG = 32


def reply_parts(tokenizer: Tokenizer, request: Request, stream: Iterable[str]) -> Iterator[tuple[Part, str]]:
    """Each new piece of a request that `stream` drives, with its part. The marks around reasoning are left out."""
    sent, begun = 0, set()
    for _ in itertools.chain(stream, [""]):
        raw = request.raw_text if request.done else _settled(request.raw_text)
        reasoning, answer_start = tokenizer.split_reply(request.prompt_ids, raw)
        spans: dict[Part, slice] = {"reasoning": reasoning, "answer": slice(answer_start, None)}
        for part, span in spans.items():
            start, end, _ = span.indices(len(raw))
            text = tokenizer.without_special_tokens(raw[max(start, sent) : end])
            if start and part not in begun:  # Line breaks after a mark belong to it.
                text = text.lstrip("\n")
            if text:
                begun.add(part)
                sent = end
                yield part, text


def _settled(raw: str) -> str:
    """`raw` without what may turn out to be a mark: half of a tag, or the white space before a first one."""
    tag = _UNFINISHED_TAG.search(raw, max(0, len(raw) - _LONGEST_TAG))
    settled = raw[: tag.start()] if tag else raw
    return "" if settled.isspace() else settled
