"""Limits on one prompt, which keep its template and its tokenizer within seconds and a laptop's memory."""

from collections.abc import Iterable
from typing import Any

MAX_TEXT_BYTES = 8_000_000  # In UTF-8. A context of a million tokens is about 4 MB.
MAX_DEPTH = 100  # Python's own limit on recursion is 1,000 calls, and a template makes several for each level.
TOO_LONG = f"has more than {MAX_TEXT_BYTES // 10**6} MB of text"
TOO_DEEP = f"has lists or objects nested more than {MAX_DEPTH} deep"


def is_too_long(texts: Iterable[str]) -> bool:
    sizes = (len(text) if text.isascii() else len(text.encode(errors="surrogatepass")) for text in texts)
    return sum(sizes) > MAX_TEXT_BYTES


def is_too_deep(value: Any) -> bool:
    """It goes level by level, since recursion is what such a value breaks. One that holds itself is too deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, (dict, list, tuple))}
        if not nested:
            return False
        level = [item for one in nested.values() for item in (one.values() if isinstance(one, dict) else one)]
    return True
