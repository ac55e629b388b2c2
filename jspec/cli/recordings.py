from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.evaluation.recordings import clear_recordings, list_recordings, recordings_folder
from jspec.evaluation.tables import Table


@dataclass(frozen=True)
class Recordings:
    """List or clear the recordings that replay uses."""

    recordings: Path | None = None
    """Their folder. The default is in the user's cache."""
    clear: bool = False
    """Delete them."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Recordings, "recordings", arguments)
    folder = recordings_folder(options.recordings)
    if options.clear:
        print(f"Recordings deleted from {folder}: {clear_recordings(folder)}")
    else:
        rows = [list(found.values()) for found in list_recordings(folder)]
        columns = ["name", "target", "taps", "temperature", "turns", "size"]
        Table(f"Recordings in {folder}: {len(rows)}", columns, rows).print()
