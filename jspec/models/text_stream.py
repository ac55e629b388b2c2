"""The text of a reply as its tokens arrive, at a cost for each token that does not grow with the reply."""

from collections.abc import Sequence

from jspec.models.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT = 4  # Tokens that are decoded again beside new ones. They hold any unfinished character, of up to 4 bytes.
_FIRST_MARK = 0xD800  # Text never has surrogates, so they can stand for special tokens in it.


class TextStream:
    """Once it is closed, `pieces` add up to `tokenizer.decode_output` of all tokens, cut before the first stop string.

    Text does not show special tokens, but a stop string may name them.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()):
        self.pieces: list[str] = []  # What became certain with each token, and then with `close`.
        self.ends: list[int] = []  # The whole characters after each token, with those that may begin a stop string.
        self.stopped = False
        self._tokenizer, self._decoder = tokenizer, _TailDecoder(tokenizer)
        self._special: list[tuple[int, str]] = []  # Each special token, and where in the text it stood.
        named = {name for stop in stops for name in tokenizer.special_tokens if name in stop}
        self._marks = {name: chr(_FIRST_MARK + index) for index, name in enumerate(named)}
        self._in_text = _StopFinder(stops)
        self._in_marked_text = _StopFinder([_marked(stop, self._marks) for stop in stops] if named else ())
        self._held = ""  # The end of the text, which may be the start of a stop string.

    def add(self, token: int) -> None:
        name, length = self._tokenizer.core.id_to_token(token), self.ends[-1] if self.ends else 0
        if is_special := name in self._tokenizer.special_tokens:
            self._special.append((length, name))
        new = "" if is_special or name is None else self._decoder.add(token)
        self.ends.append(length + len(new))
        self._release(new, self._marks.get(name or "", ""))

    def with_special_tokens(self) -> str:
        """The text that is certain, with the special tokens in their places."""
        text, parts, start = "".join(self.pieces), [], 0
        for place, name in self._special:
            if place <= len(text):
                parts += [text[start:place], name]
                start = place
        return "".join([*parts, text[start:]])

    def close(self) -> None:
        """No more tokens will come, so all that was held back is certain."""
        if not self.stopped:
            self._release(self._decoder.unfinished, "")
        if not self.stopped:
            self.pieces.append(self._held)
        self._held = self._decoder.unfinished = ""

    def _release(self, new: str, mark: str) -> None:
        text = self._held + new
        self._in_text.add(new)
        self._in_marked_text.add(new + mark)
        finders = self._in_text, self._in_marked_text
        found = [finder for finder in finders if finder.found]
        certain = len(text) - max(self._length_of(finder.tail) for finder in found or finders)
        self.pieces.append(text[:certain])
        self._held, self.stopped = text[certain:], bool(found)

    def _length_of(self, marked_text: str) -> int:
        return len(marked_text) - sum(map(marked_text.count, self._marks.values()))


def _marked(stop: str, marks: dict[str, str]) -> str:
    for name in sorted(marks, key=len, reverse=True):
        stop = stop.replace(name, marks[name])
    return stop


class _TailDecoder:
    """Decodes only the latest few tokens.

    The library's `DecodeStream` does not serve: it fails on broken characters under byte fallback, and decodes all of
    a run of invalid bytes again for each token.
    """

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._tail = tokenizer.encode_piece("a") if tokenizer.keeps_first_space else []
        self._given = len(tokenizer.decode(self._tail))  # The characters of the tail's text that are not new.
        self.unfinished = ""  # A replacement character at the end, which more bytes may turn into a real one.

    def add(self, token: int) -> str:
        """The characters that `token` completes."""
        if len(self._tail) >= 3 * _CONTEXT:
            self._tail = self._tail[-_CONTEXT:]
            self._given = len(self._tokenizer.decode(self._tail)) - len(self.unfinished)
        self._tail.append(token)
        text = self._tokenizer.decode(self._tail)
        whole = text.removesuffix(_REPLACEMENT)
        new, self._given, self.unfinished = whole[self._given :], len(whole), text[len(whole) :]
        return new


class _StopFinder:
    def __init__(self, stops: Sequence[str]):
        self._stops = stops
        self.found = False
        self.tail = ""  # The text from where a stop string begins, or may yet begin.

    def add(self, new: str) -> None:
        if not self._stops:
            return
        text = self.tail + new
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self.found = bool(starts)
        begun = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        self.tail = text[min(starts) if starts else next(begun, len(text)) :]
