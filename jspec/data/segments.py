"""Tokenise the growing texts of many conversations, at the cost of tokenising each once."""

import itertools
import re
from array import array
from collections.abc import Iterable, Sequence

from jspec.models.tokenizer import Tokenizer

Ids = Sequence[int]  # Mostly an `array`, which NumPy takes at once and the garbage collector need not walk.


class SegmentEncoder:
    """No token spans a special token, so a text can be cut before each end token, and its parts' ids cached."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]):
        added = tokenizer.core.get_added_tokens_decoder()
        self.tokenizer, self.end_tokens = tokenizer, tuple(end_tokens)
        self.end_texts = [added[id].content for id in end_tokens if id in added]
        can_cut = tokenizer.template is not None and not tokenizer.core.encode_special_tokens
        tokens = [added[id] for id in end_tokens if id in added and can_cut]
        marks = [re.escape(one.content) for one in tokens if not (one.lstrip or one.single_word or one.normalized)]
        self._marks = re.compile("|".join(marks) or r"\Z")
        self._known: dict[tuple[str, bool], array] = {}  # By text, and whether it gets the start token.

    def _segments(self, text: str, is_plain: bool) -> list[tuple[str, bool]]:
        if is_plain or self.tokenizer.template is None:
            return [(text, not self.tokenizer.has_start(text))]
        cuts = [0, *(found.start() for found in self._marks.finditer(text)), len(text)]
        return [(text[start:end], False) for start, end in itertools.pairwise(cuts) if start < end]

    def learn(self, chats: Iterable[str], documents: Iterable[str] = ()) -> "SegmentEncoder":
        """Tokenise these in one batch, on all cores. Other threads run meanwhile."""
        wanted = {segment for text in chats for segment in self._segments(text, False)}
        wanted |= {segment for text in documents for segment in self._segments(text, True)}
        for with_start in (False, True):
            if texts := [text for text, own in wanted if own == with_start]:
                encodings = self.tokenizer.core.encode_batch_fast(texts, add_special_tokens=with_start)
                self._known |= {
                    (text, with_start): array("i", one.ids) for text, one in zip(texts, encodings, strict=True)
                }
        return self

    def encode(self, text: str, is_plain: bool = False) -> array:
        """As `Tokenizer.encode`. Text that `is_plain` did not come from the template."""
        ids = array("i")
        for segment in self._segments(text, is_plain):
            if segment not in self._known:
                (encoding,) = self.tokenizer.core.encode_batch_fast([segment[0]], add_special_tokens=segment[1])
                self._known[segment] = array("i", encoding.ids)
            ids += self._known[segment]
        return ids

    def continuation(self, context: str, text: str) -> Ids:
        """The ids of `text` as it follows `context`, whose own ids are already fixed."""
        before, both = self.encode(context), self.encode(context + text)
        if both[: len(before)] == before:
            return both[len(before) :]
        # A token would span the join. A new line stands in for the context, so that SentencePiece adds no space.
        line, after_it = self.tokenizer.encode_piece("\n"), self.tokenizer.encode_piece(f"\n{text}")
        return after_it[len(line) :] if after_it[: len(line)] == line else self.tokenizer.encode_piece(text)

    def ended(self, ids: Ids, end: int | None) -> Ids:
        return ids if end is None or (ids and ids[-1] in (*self.end_tokens, end)) else [*ids, end]
