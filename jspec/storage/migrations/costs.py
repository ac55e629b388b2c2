"""The versions of the file that `jspec costs` writes."""

from typing import Any

from jspec.storage.files import Format
from jspec.storage.migrations.identities import built_in_name


def _name_the_drafter_as_results_do(header: dict[str, Any]) -> None:
    method = header.get("method")
    if isinstance(method, dict) and isinstance(method.get("drafter"), str):
        method["drafter"] = built_in_name(method["drafter"])


FORMAT = Format(2, {1: _name_the_drafter_as_results_do})
