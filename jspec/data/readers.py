"""Stream the rows of one file. Each comes with its place, and one that cannot be read comes as a `BadRow`."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet

from jspec.common.errors import JspecError, require
from jspec.data.layouts import COLUMNS, LIST_COLUMNS
from jspec.data.messages import TooDeep
from jspec.data.tally import BadRow
from jspec.models.text_limits import is_too_deep

MAX_ROW_SIZE = 16_000_000  # Characters in a text file, and bytes in a table.
JSON, SHEETS, TABLES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
KINDS = (*JSON, *SHEETS, *TABLES, ".txt")
_CODECS = {".gz": "gzip", ".zst": "zstd"}
_WINDOW, _TITLE_LINES, _BATCH_ROWS = 1 << 20, 50, 128
_UNDECODED = re.compile("[\udc80-\udcff]")
_JSON_START, _ARRAY_OR_INDENTED = re.compile(r'\{\s*"|\[\s*[{"\]]'), re.compile(r"\[|\{\s*\n")
_BETWEEN_VALUES = re.compile(r"[\s,]*")

Row = tuple[str, Any]


def kind_of(path: Path) -> str:
    """The suffix that names the format, under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def read_rows(path: Path, column: str | None = None) -> Iterator[Row]:
    kind = kind_of(path)
    require(kind in KINDS, f"The suffix of {path} must say its format. Save it as one of {', '.join(KINDS)}.")
    with _refusing_damage(path):
        if kind in TABLES:
            yield from table_rows(_batches(path))
            return
        with _open_text(path) as file:
            if kind in SHEETS:
                yield from _sheet_rows(file, path, column)
            elif kind not in JSON:
                require(not _starts_with(path, _JSON_START), f"{path} holds JSON, not plain text. Rename it to .jsonl.")
                yield from _line_rows(file, path, str)
            elif _starts_with(path, _ARRAY_OR_INDENTED):  # Tools write these, and lines, under any of JSON's suffixes.
                yield from _json_values(file, path)
            else:
                yield from _line_rows(file, path, _json_line)


def check_whole(path: Path) -> None:
    """Refuse a table that was cut off now, and not after hours of reading the files before it."""
    if kind_of(path) in TABLES:
        with _refusing_damage(path):
            _batches(path)


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise JspecError(f"{path} is damaged or cut off: {str(error)[:200]}. Get a whole copy.") from None


def _batches(path: Path) -> Iterable[pa.RecordBatch]:
    if kind_of(path) == ".parquet":
        file = pa.parquet.ParquetFile(path, buffer_size=_WINDOW, pre_buffer=False, page_checksum_verification=True)
        return file.iter_batches(_BATCH_ROWS, use_threads=False)
    source = pa.OSFile(str(path))
    if source.read_at(6, 0) == b"ARROW1":  # Arrow's files and the streams that `datasets` writes share one suffix.
        file = pa.ipc.open_file(source)
        return map(file.get_batch, range(file.num_record_batches))
    if source.read_at(8, max(0, source.size() - 8)) != b"\xff" * 4 + bytes(4):
        raise pa.ArrowInvalid("it does not end as an Arrow stream does")
    source.seek(0)
    return pa.ipc.open_stream(source)


def table_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    numbers = itertools.count(1)
    for batch in batches:
        batch.validate(full=True)
        for part in (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS)):
            for rows in [part] if part.nbytes <= MAX_ROW_SIZE else [part.slice(at, 1) for at in range(len(part))]:
                for row in map(table_row, rows.to_pylist()) if rows.nbytes <= MAX_ROW_SIZE else [_too_large()]:
                    yield f"row {next(numbers)}", row


def table_row(row: Any) -> Any:
    return TooDeep() if is_too_deep(row) else _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """A table gives each object every key that any row has, such as other tools' arguments, with null for a value."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _too_large() -> BadRow:
    return BadRow(f"this row is larger than {MAX_ROW_SIZE // 10**6} MB")


def _fault_in(text: str) -> BadRow | None:
    if len(text) > MAX_ROW_SIZE:
        return _too_large()
    undecoded = not text.isascii() and _UNDECODED.search(text)
    return BadRow("this is not UTF-8 or UTF-16 text", "save the file as UTF-8") if undecoded else None


def _open_text(path: Path) -> TextIO:
    codec = _CODECS.get(path.suffix.lower())
    with pa.input_stream(str(path), compression=codec) as stream:
        encoding = json.detect_encoding(stream.read(4))
    return io.TextIOWrapper(pa.input_stream(str(path), compression=codec), encoding, errors="surrogateescape")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """A line that is too long is cut one character past the limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
        require("\0" not in line, f"{path}, line {number}: there is a NUL character. Is this a text file?")
        yield line.removesuffix("\x1a")
        while line and not line.endswith("\n"):
            line = file.readline(_WINDOW)


def _line_rows(file: TextIO, path: Path, parse: Callable[[str], Any]) -> Iterator[Row]:
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            yield f"line {number}", _fault_in(line) or parse(line.strip())


def _sheet_rows(file: TextIO, path: Path, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _lines(file, path)
    title_lines, delimiter, header = _find_header(lines, path, column)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        place = f"line {title_lines + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # There is no telling where the next row begins, so this cannot be skipped.
            cause = _too_large() if "field limit" in str(error) else f"its quotes do not match ({error})"
            raise JspecError(f"{path}, {place}: {cause}.") from None
        if any(cell.strip() for cell in cells[len(header) :]):
            yield place, BadRow("this row has more cells than the header", f"quote text that holds {delimiter!r}")
        elif any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != header:
            row = {name: _cell(name, cell) for name, cell in zip(header, cells, strict=False) if name and cell.strip()}
            yield place, _fault_in("".join(cells)) or row


def _find_header(lines: Iterator[str], path: Path, column: str | None) -> tuple[int, str, list[str]]:
    """The first line that names a known column: how many lines are above it, its delimiter and its names."""
    wanted, above = {column} if column else set(COLUMNS), list[dict[str, list[str]]]()
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES)):
        # A single column has no delimiter, so its text needs no quotes.
        splits = {
            mark: next(csv.reader([line[:_WINDOW]], delimiter=mark, skipinitialspace=True), []) for mark in "\x1f,;\t|"
        }
        names = {mark: [cell.strip().lower() for cell in cells] for mark, cells in splits.items()}
        if marks := [mark for mark in names if wanted.intersection(names[mark])]:
            mark = max(marks, key=lambda mark: len(names[mark]))
            # If an earlier line has as many cells, that was the header, and this is data that holds a column's name.
            if not column and any(
                sum(map(bool, title[mark])) >= max(2, sum(map(bool, names[mark]))) for title in above
            ):
                break
            twice = sorted({name for name in names[mark] if name and names[mark].count(name) > 1})
            require(not twice, f"{path}, line {number + 1}: the header names {', '.join(twice)} twice.")
            return number, mark, names[mark]
        above.append(names)
    wish = f"the column {column!r}" if column else f"one of {', '.join(COLUMNS)}. Say which to use with --column"
    raise JspecError(f"{path} has no header that names {wish}.")


def _cell(name: str, text: str) -> Any:
    if name in ("id", "question_id") and (number := re.fullmatch(r"(0|[1-9]\d{0,17})(\.0+)?", text.strip())):
        return int(number[1])
    if name in ("id", "question_id", "category"):
        return text.strip()
    if name in LIST_COLUMNS or re.match(r'\[\s*\{\s*"(role|from)"', text):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), list):
                return value
    return text


def _starts_with(path: Path, pattern: re.Pattern[str]) -> bool:
    with _open_text(path) as file:
        return bool(pattern.match(file.read(_WINDOW).lstrip()))


def _json_line(line: str) -> Any:
    try:
        return json.loads(line.removeprefix("\ufeff"))  # Joining two files leaves the second one's byte order mark.
    except (ValueError, RecursionError) as error:
        return _json_fault(error)


def _json_fault(error: Exception) -> BadRow:
    cause = getattr(error, "msg", "it has too long a number").removesuffix(" at")
    return TooDeep() if isinstance(error, RecursionError) else BadRow("this row is not valid JSON", cause)


def _json_values(file: TextIO, path: Path) -> Iterator[Row]:
    """The items of an array, or indented objects one after another.

    ijson does not serve: it refuses NaN, which Python writes, and silently turns half a surrogate pair into "?".
    """
    decode, text = json.JSONDecoder().raw_decode, file.read(_WINDOW).lstrip()
    closing, at = ("]", 1) if text.startswith("[") else ("", 0)
    for number in itertools.count(1):
        while len(text) - at <= MAX_ROW_SIZE + _WINDOW and (
            more := file.read(MAX_ROW_SIZE)
        ):  # The next row must be whole.
            text, at = text[at:] + more, 0
        start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        if text[start : start + 1] in ("", "]", "\x1a"):
            break
        try:
            row, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            fault = f"{_json_fault(error)}, or {_too_large()}" if file.read(1) else _json_fault(error)
            raise JspecError(f"{path}, row {number}: {fault}. The rest of the file cannot be read.") from None
        yield f"row {number}", _fault_in(text[start:at]) or row
    rest = text[start:].replace("\x1a", "").strip()
    require(rest == closing, f"{path} is not a whole JSON array: it is cut off, or more text follows it.")
