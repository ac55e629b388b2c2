"""The versions of training.json."""

from jspec.storage.files import Format

FORMAT = Format(1)
