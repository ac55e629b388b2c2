"""Read a user's TOML file, within limits that keep the parser quick and small."""

import re
import tomllib
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError, require

MAX_BYTES, MAX_VALUES, MAX_NESTING = 1_000_000, 20_000, 32
# The parser's memory grows with the square of a dotted key's length, so such a key is refused before it is parsed.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}""")


def read_toml(path: Path) -> dict[str, Any]:
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than 1 MB. Keep prompts in a file of their own.")
    too_deep = f"{path} nests lists or tables more than {MAX_NESTING} deep. No option needs that."
    try:
        text = path.read_bytes().decode("utf-8-sig")
        document = None if _DEEP_KEY.search(text) else tomllib.loads(text)
    except RecursionError:
        document = None
    except ValueError as error:
        raise JspecError(f"{path} is not valid UTF-8 TOML: {error}.") from None
    if document is None:
        raise JspecError(too_deep)
    level, count = [document], 0
    for _ in range(MAX_NESTING + 1):
        level = [item for value in level for item in _inside(value)]
        count += len(level)
    require(not level, too_deep)
    require(count <= MAX_VALUES, f"{path} has more than {MAX_VALUES:,} values. Split it into several files.")
    return document


def _inside(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
