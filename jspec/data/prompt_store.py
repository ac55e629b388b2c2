"""Prompts in a temporary database on disk, so that millions can be read in any order without filling memory."""

import pickle
import sqlite3

from jspec.common.errors import JspecError
from jspec.data.prompt import Prompt
from jspec.data.tally import BadRow, Tally
from jspec.storage.migrations.corpora import ListDigest


class PromptStore:
    """With `keep_replies`, the rows' own replies count as replies, and are part of `hash`."""

    def __init__(self, keep_replies: bool = False):
        self._keep_replies, self._count, self.hash = keep_replies, 0, ListDigest()
        self._database = sqlite3.connect("")  # SQLite deletes it on closing, and even after a kill.
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(
            "CREATE TABLE prompts (number INTEGER PRIMARY KEY, id BLOB UNIQUE, place BLOB, row BLOB)"
        )
        self.skipped = Tally()
        self.has_replies = self.needs_replies = False  # Whether any row has one of its own, and any turn lacks one.

    def __len__(self) -> int:
        return self._count

    def add(self, prompt: Prompt, place: str) -> None:
        id = str(prompt.id).encode(errors="surrogatepass")
        if earlier := self._database.execute("SELECT place FROM prompts WHERE id = ?", (id,)).fetchone():
            raise BadRow("an id is used twice", f"{prompt.id!r:.60} is already on {pickle.loads(earlier[0])}")
        try:
            self._database.execute(
                "INSERT INTO prompts VALUES (?, ?, ?, ?)", (self._count, id, pickle.dumps(place), pickle.dumps(prompt))
            )
        except sqlite3.OperationalError as error:
            raise JspecError(
                f"Cannot hold the prompts in a temporary file ({error}). Set TMPDIR to a disk with room."
            ) from None
        self.hash.extend([prompt.identity(self._keep_replies)])
        self._count += 1
        self.has_replies |= _is_whole(prompt) or bool(prompt.answers)
        self.needs_replies |= self.needs_a_reply(prompt)

    def needs_a_reply(self, prompt: Prompt) -> bool:
        return not _is_whole(prompt) and (len(prompt.answers) < prompt.turn_count or not self._keep_replies)

    def __getitem__(self, number: int) -> tuple[str, Prompt]:
        """A prompt's place in its file, and the prompt."""
        place, row = self._database.execute("SELECT place, row FROM prompts WHERE number = ?", (number,)).fetchone()
        return pickle.loads(place), pickle.loads(row)

    def close(self) -> None:
        self._database.close()


def _is_whole(prompt: Prompt) -> bool:
    return prompt.is_document or prompt.labelled is not None
