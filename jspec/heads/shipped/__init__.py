"""The trained heads that come with the package. Each is in a folder TARGET@N, and the highest N is the default.

Earlier ones stay, so that the results which were made with them can be repeated.
"""

import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jspec.common.errors import require
from jspec.models.outline import Outline
from jspec.storage.files import PathLike, read_json

FOLDER = Path(__file__).parent
_SIGNS, _MOST_FLIPPED = 256, 48  # Fine-tuning flips a few signs. An unrelated model has 128 others, give or take 8.


def heads_for(target: Outline | str) -> dict[str, Path]:
    """Each head's name, which is shipped@N, and its folder, newest first.

    A target is known by its Hugging Face name at any revision, or else by its weights, which may be fine-tuned.
    """
    name = (target if isinstance(target, str) else target.origin.name).partition("@")[0].casefold()
    paths = sorted(FOLDER.glob("*/config.json"), key=lambda path: -int(path.parent.name.rpartition("@")[2]))
    heads = [(path.parent, read_json(path)["jspec"]["target"]) for path in paths]
    folders = [folder for folder, made_for in heads if made_for["name"].casefold() == name]
    if not folders and not isinstance(target, str):
        folders = [folder for folder, made_for in heads if _is_copy_of(made_for, target)]
    return {f"shipped@{folder.name.rpartition('@')[2]}": folder for folder in folders}


def _is_copy_of(made_for: dict[str, Any], target: Outline) -> bool:
    tokenizer = target.origin.tokenizer
    if made_for["tokenizer"] != (tokenizer and tokenizer.digest):
        return False
    if signs := made_for.get("embedding_signs"):
        return (int(signs, 16) ^ int(embedding_signs(target), 16)).bit_count() <= _MOST_FLIPPED
    return made_for["weights"] == target.weights_digest()


def embedding_signs(target: Outline) -> str:
    """The signs of some entries, in hexadecimal. In a shipped head's config, they tell its target's descendants."""
    places = np.arange(_SIGNS)
    rows = np.asarray(target.embed_tokens(jnp.asarray(places * target.vocab_size // _SIGNS)))
    return np.packbits(rows[places, places * 7 % rows.shape[1]] > 0).tobytes().hex()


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
