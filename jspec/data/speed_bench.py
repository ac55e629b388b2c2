"""SPEED-Bench, as NVIDIA's scripts prepare it. Its licence lets nobody else hand it on, so it is never fetched.

Model-Optimizer writes CONFIG/test.parquet, with `turns`. NeMo writes CONFIG.jsonl, with those turns as `messages`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jspec.common.console import say
from jspec.common.errors import require
from jspec.data.layouts import prompt_from
from jspec.data.messages import decoded, lowered, text_of
from jspec.data.prompt import SPEED_BENCH, Prompt
from jspec.data.readers import Row
from jspec.data.sources import rows_of
from jspec.data.tally import BadRow

PREFIX = f"{SPEED_BENCH}:"
_FOR_ACCEPTANCE = "qualitative"  # The config that acceptance lengths are published for.
_CONFIG = re.compile(r"qualitative|throughput_\d+k", re.IGNORECASE)
_HOW_TO_PREPARE = (
    "Prepare it with examples/specdec_bench/prepare_data.py of NVIDIA/Model-Optimizer, or with NeMo's "
    f"speed-bench/prepare.py, and give what that wrote as {PREFIX}DIR."
)


def is_speed_bench(source: Any) -> bool:
    return isinstance(source, str) and (source == SPEED_BENCH or source.startswith(PREFIX))


def with_path_found(source: str, find: Callable[[str], str]) -> str:
    path = source.removeprefix(PREFIX)
    found = (new for old in (path, f"{path}.jsonl") if path != source and (new := find(old)) != old)
    return next((PREFIX + new for new in found), source)


def speed_bench_rows(source: str) -> Iterator[Row]:
    _, _, path = source.partition(":")
    require(path, f"SPEED-Bench is not fetched by name. {_HOW_TO_PREPARE}")
    for index, (place, row) in enumerate(rows_of(_chosen_file(Path(path).expanduser()))):
        try:
            yield place, row if isinstance(row, BadRow) else _prompt(row, index)
        except BadRow as fault:
            yield place, fault


def _chosen_file(path: Path) -> Path:
    for file in (path, Path(f"{path}.jsonl")):
        if file.is_file():
            return file
    # Model-Optimizer's --output_dir holds speed/CONFIG/test.parquet.
    inside = sorted(file for depth in range(3) for file in path.glob("*/" * depth + "*") if file.is_file())
    configs = {file: file.parent.name for file in inside if re.fullmatch(r"test[-\dof]*\.parquet", file.name)}
    configs |= {file: file.stem for file in inside if file.suffix.lower() == ".jsonl"}
    files = [file for file, config in configs.items() if _CONFIG.fullmatch(config) or file == path / "test.parquet"]
    require(files, f"There is no CONFIG/test.parquet or CONFIG.jsonl of SPEED-Bench in {path}. {_HOW_TO_PREPARE}")
    if len(files) == 1:
        return files[0]
    usual, choices = [file for file in files if configs[file].lower() == _FOR_ACCEPTANCE], ", ".join(map(str, files))
    require(len(usual) == 1, f"{path} holds several configs of SPEED-Bench. After {PREFIX} give one of {choices}.")
    say(f"Of SPEED-Bench's configs, {usual[0]} is taken. For another, give its own path after {PREFIX}")
    return usual[0]


def _prompt(row: Any, index: int) -> Prompt:
    fields = lowered(row, "a row")
    if "category" not in fields or not fields.keys() & {"turns", "messages"}:
        raise BadRow("this is no row of SPEED-Bench", "it needs a category, and turns or messages")
    if "turns" not in fields:
        fields["turns"] = _turns_in(decoded(fields["messages"], "messages"))
    own = {key: fields[key] for key in ("question_id", "category", "turns") if key in fields}
    return replace(prompt_from(own, index), benchmark=SPEED_BENCH)


def _turns_in(messages: Any) -> list[str]:
    """They are all the user's, with no replies between them, which is why no ordinary reader takes them."""
    entries = [lowered(entry, "each message") for entry in (messages if isinstance(messages, list) else [messages])]
    if any(str(entry.get("role")).strip().lower() != "user" for entry in entries):
        raise BadRow("this is no row of SPEED-Bench", "its messages must all be the user's")
    return [text_of(entry.get("content"), "messages") for entry in entries]
