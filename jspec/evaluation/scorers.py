"""Score a reply against a prompt's answer. Nothing that a model wrote is ever run."""

import re
import string
from collections.abc import Callable
from fractions import Fraction

Scorer = Callable[[str, str], float]  # (the reply, the answer) -> a score, where more is better.

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100}|(?=\.\d))(?:\.\d{1,100})?(?:[eE][+-]?\d{1,2}\b)?(?:/[1-9]\d{0,99})?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_FINAL = re.compile(r"####(?=\s*-?\.?\d[^\n]*\s*\Z)|\\boxed|answer is|answer:", re.IGNORECASE)


def exact(text: str, answer: str) -> float:
    """Equal, but for letter case, spacing, and quotes or a full stop around it."""

    def bare(words: str) -> list[str]:
        return words.casefold().strip(string.whitespace + "\"'`*.!").split()

    return float(bare(text) == bare(answer))


def number(text: str, answer: str) -> float:
    """The same final number, to one part in a million."""
    ours, theirs = final_number(text), final_number(answer)
    return float(ours is not None and theirs is not None and abs(ours - theirs) <= abs(theirs) / 10**6)


def final_number(text: str) -> Fraction | None:
    """The first number after the last mark of an answer, such as GSM8K's ####, or else the last number of all."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("\N{MINUS SIGN}", "-").replace("$", "").replace("{,}", ",")
    *before, ending = _FINAL.split(text)
    found = (before and _NUMBER.findall(ending)[:1]) or _NUMBER.findall(text)
    if not found:
        return None
    above, _, below = found[-1].replace(",", "").partition("/")
    return Fraction(above) / int(below or 1)


def numeric_fault(answer: str) -> str | None:
    """Why `number` cannot score by this answer. A spreadsheet may have saved 9.5 as 9,5, or 1001 as 1 001."""
    if final_number(answer) is None or answer.strip() == "#DIV/0!":
        return "has no number to score by"
    if re.fullmatch(r"[-\d.,'\s]+", answer) and len(_NUMBER.findall(answer)) > 1:
        return f"is {answer!r:.40}, which is not one number. Write it with a decimal point, and no spaces"
    return None


SCORERS: dict[str, Scorer] = {"exact": exact, "number": number}
