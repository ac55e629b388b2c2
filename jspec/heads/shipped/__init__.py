"""The trained heads that come with the package. Each is in a folder TARGET@N, and the highest N is the default.

Earlier ones stay, so that the results which were made with them can be repeated.
"""

import re
from pathlib import Path

from jspec.common.errors import require
from jspec.models.outline import Outline
from jspec.storage.files import PathLike, read_json

FOLDER = Path(__file__).parent


def heads_for(target: Outline | str) -> dict[str, Path]:
    """Each head's name, which is shipped@N, and its folder, newest first.

    A target is known by its Hugging Face name at any revision or, if it was loaded from a folder, by its weights.
    """
    name = (target if isinstance(target, str) else target.origin.name).partition("@")[0].casefold()
    paths = sorted(FOLDER.glob("*/config.json"), key=lambda path: -int(path.parent.name.rpartition("@")[2]))
    heads = [(path.parent, read_json(path)["jspec"]["target"]) for path in paths]
    folders = [folder for folder, made_for in heads if made_for["name"].casefold() == name]
    if not folders and not isinstance(target, str):
        folders = [folder for folder, made_for in heads if made_for["weights"] == target.weights_digest()]
    return {f"shipped@{folder.name.rpartition('@')[2]}": folder for folder in folders}


def head_for(target: Outline | str) -> Path | None:
    return next(iter(heads_for(target).values()), None)


def is_shipped_name(name: object) -> bool:
    """A folder that has such a name is given as ./NAME."""
    return isinstance(name, str) and bool(re.fullmatch(r"shipped(@\d+)?", name))


def located(name: PathLike, target: Outline | str) -> PathLike:
    """The folder of `shipped` or `shipped@N`. Any other name is returned as it is."""
    if not is_shipped_name(name):
        return name
    heads = heads_for(target)
    found = next((folder for own, folder in heads.items() if name in (own, "shipped")), None)
    whose = target if isinstance(target, str) else target.origin.name
    require(found, f"No head {name} ships for {whose}. " + (f"It has {', '.join(heads)}." if heads else "Train one."))
    return Path(str(found))
