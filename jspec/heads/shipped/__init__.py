"""The trained heads that come with the package, each in a folder named as its target is."""

from pathlib import Path

from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.storage.files import read_json

FOLDER = Path(__file__).parent


def _shipped() -> list[tuple[Path, dict[str, str]]]:
    return [(path.parent, read_json(path)["jspec"]["target"]) for path in sorted(FOLDER.glob("*/config.json"))]


def head_named_for(name: str) -> Path | None:
    """The head for a Hugging Face name, at any revision. This needs no weights."""
    wanted = name.partition("@")[0].casefold()
    return next((folder for folder, made_for in _shipped() if made_for["name"].casefold() == wanted), None)


def head_for(target: Model) -> Path | None:
    """The head for a target's name or, if it was loaded from a folder, for its weights."""
    same_weights = (folder for folder, made_for in _shipped() if made_for["weights"] == weights_digest(target))
    return head_named_for(target.origin.name) or next(same_weights, None)
