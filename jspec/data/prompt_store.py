"""Prompts in a temporary database on disk, so that millions can be read in any order without filling memory."""

import hashlib
import json
import pickle
import sqlite3

from jspec.common.errors import JspecError
from jspec.data.prompt import Prompt
from jspec.data.tally import BadRow


class PromptStore:
    """`with_answers` makes the rows' own answers part of `digest`."""

    def __init__(self, with_answers: bool = False):
        self._with_answers, self._count, self._hash = with_answers, 0, hashlib.sha256(b"[")
        self._database = sqlite3.connect("")  # SQLite deletes it on closing, and even after a kill.
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(
            "CREATE TABLE prompts (number INTEGER PRIMARY KEY, id BLOB UNIQUE, place BLOB, row BLOB)"
        )
        self.answered = self.unanswered = 0  # Rows with a reply of their own, and rows with a turn that has none.

    def __len__(self) -> int:
        return self._count

    def add(self, prompt: Prompt, place: str) -> None:
        id = str(prompt.id).encode(errors="surrogatepass")
        if earlier := self._database.execute("SELECT place FROM prompts WHERE id = ?", (id,)).fetchone():
            raise repeated_id(prompt, pickle.loads(earlier[0]))
        try:
            self._database.execute(
                "INSERT INTO prompts VALUES (?, ?, ?, ?)", (self._count, id, pickle.dumps(place), pickle.dumps(prompt))
            )
        except sqlite3.OperationalError as error:
            raise JspecError(
                f"Cannot hold the prompts in a temporary file ({error}). Set TMPDIR to a disk with room."
            ) from None
        text = json.dumps(prompt.identity(self._with_answers), sort_keys=True, default=str)
        self._hash.update(f"{', ' if self._count else ''}{text}".encode())
        self._count += 1
        as_it_is, answers = prompt.is_document or prompt.labelled is not None, len(prompt.answers)
        self.answered += as_it_is or answers > 0
        self.unanswered += not as_it_is and (answers < prompt.turn_count or not self._with_answers)

    def __getitem__(self, number: int) -> tuple[str, Prompt]:
        """A prompt with its place in its file."""
        place, row = self._database.execute("SELECT place, row FROM prompts WHERE number = ?", (number,)).fetchone()
        return pickle.loads(place), pickle.loads(row)

    def digest(self) -> str:
        """What `identity.digest` gives for the list of the prompts' identities."""
        whole = self._hash.copy()
        whole.update(b"]")
        return whole.hexdigest()[:16]

    def close(self) -> None:
        self._database.close()


def repeated_id(prompt: Prompt, earlier: str) -> BadRow:
    return BadRow("an id is used twice", f"{prompt.id!r:.60} is already on {earlier}")
