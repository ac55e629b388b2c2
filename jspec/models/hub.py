"""From a Hugging Face name or a folder to files on disk."""

import contextlib
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from jspec.errors import JspecError, require
from jspec.files import PathLike

SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
SAFETENSORS = ("model*.safetensors",)


def fetch(
    name: PathLike, patterns: tuple[str, ...], revision: str | None = None, quiet: bool = True
) -> tuple[Path, str | None]:
    """The folder that holds the model's files, and its Hub commit. `name@revision` also works."""
    if Path(name).expanduser().is_dir():
        require(revision is None, f"{name} is a folder, so it has no revision {revision!r}.")
        return Path(name).expanduser(), None
    repo, _, pinned = str(name).partition("@")
    require(not Path(name).exists(), f"{name} is a file. Give the folder that holds config.json.")
    try:
        with disable_progress_bars() if quiet else contextlib.nullcontext():
            folder = huggingface_hub.snapshot_download(
                repo, revision=revision or pinned or None, allow_patterns=list(patterns), ignore_patterns=["*/*"]
            )
    except errors.GatedRepoError:
        raise JspecError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise JspecError(f"{repo} has no revision {revision or pinned!r}.") from None
    except errors.LocalEntryNotFoundError as error:
        # The client reports a lost connection, a server's error and offline mode all as this one.
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise JspecError(
            f"{repo} is not a folder, is not in the Hugging Face cache, and could not be fetched from the Hub "
            f"({cause}). Check the name, the connection and HF_HUB_OFFLINE."
        ) from None
    except (errors.HFValidationError, errors.HfHubHTTPError):
        raise JspecError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the name, or run `hf auth login` if it is private."
        ) from None
    return Path(folder), Path(folder).name
