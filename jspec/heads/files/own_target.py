"""The target that a stored head says it drafts for."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from jspec.common.console import say
from jspec.common.errors import JspecError
from jspec.heads.files import HEAD_FILES
from jspec.heads.formats.reading import card_of_export
from jspec.heads.shipped import located
from jspec.models import hub
from jspec.models.origin import Origin, pinned_name
from jspec.storage.files import PathLike, read_json


def _named_in(folder: Path) -> tuple[str | None, str | None]:
    """The target's name, and the commit that the head was made for if that is known."""
    config, card = read_json(folder / "config.json"), card_of_export(folder)
    if notes := config.get("jspec"):
        target = notes.get("target") or notes.get("built_for") or {}
        return target.get("name"), target.get("revision")
    if title := re.search(r"^# .* draft head for `(.+)`$", card, re.MULTILINE):
        revision = re.search(r"^- Target revision: (\w+)$", card, re.MULTILINE)
        return title[1], revision and revision[1]
    return ((config.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path"), None


@contextlib.contextmanager
def loading_target_of(head: PathLike, given: str | None, default: str | None = None) -> Iterator[str]:
    """Yields the name to load: `given`, or else the head's own target, or else `default`."""
    if given is not None:
        yield given
        return
    name, revision = _named_in(hub.fetch(located(head, hub.DEFAULT_TARGET), HEAD_FILES)[0])
    if name and name != Origin.name:
        try:
            yield pinned_name(name, revision)
        except JspecError as error:  # The user never typed this name.
            raise JspecError(
                f"{head} was made for {pinned_name(name, revision)}. {error} If it has moved, give --target."
            ) from None
    elif default is not None:
        say(f"{head} does not name its target, so {default} is tried. For another, give --target.")
        yield default
    else:
        raise JspecError(f"{head} does not name the model that it drafts for. Give that with --target.")
