"""The versions of run.json, summary.json and the other headers of results."""

from jspec.storage.files import Format

FORMAT = Format(1)
