"""The versions of corpus.json."""

from jspec.storage.files import Format

FORMAT = Format(2)
