"""The versions that a result or a bug report records."""

from importlib import metadata

import jspec


def version_of(package: str) -> str:
    """jspec's own comes from its source, since a copy of the checkout runs without being installed."""
    return jspec.__version__ if package == "jspec" else metadata.version(package)
