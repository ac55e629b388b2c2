"""From a Hugging Face name or a folder to files on disk."""

import contextlib
import glob
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from jspec.common.errors import JspecError, require
from jspec.models.weights import TORCH_FILE, WEIGHTS_FILE, Stored, open_tensors
from jspec.storage.files import PathLike, read_json

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The shipped head and the published figures are for this commit, and a branch can move.
PINNED = {DEFAULT_TARGET.casefold(): "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


def fetch(
    name: PathLike, patterns: tuple[str, ...], revision: str | None = None, quiet: bool = True
) -> tuple[Path, str | None]:
    """The folder that holds the model's files, and its Hub commit. `name@revision` also works.

    If the Hub cannot be reached, its client uses the copy in the Hugging Face cache.
    """
    if Path(name).expanduser().is_dir():
        require(revision is None, f"{name} is a folder, so it has no revision {revision!r}.")
        return Path(name).expanduser(), None
    repo, _, asked = str(name).partition("@")
    require(not Path(name).exists(), f"{name} is a file. Give the folder that holds config.json.")
    revision = revision or asked or PINNED.get(repo.casefold())
    try:
        with disable_progress_bars() if quiet else contextlib.nullcontext():
            folder = huggingface_hub.snapshot_download(
                repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]
            )
    except Exception as error:  # The client, and the HTTP library under it, raise many unrelated types.
        raise JspecError(
            f"{repo} is not a folder, and could not be fetched from the Hugging Face Hub ({cause_of(error)}). Check "
            f"the name, the revision {revision or 'main'}, the connection and HF_HUB_OFFLINE. For a gated or private "
            "model, accept its terms and run `hf auth login`. Finished files are kept."
        ) from None
    return Path(folder), Path(folder).name


def fetch_tensors(
    name: PathLike, folder: Path, revision: str | None, wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, Stored]:
    """The tensors of a model whose small files are in `folder`. A shard with no `wanted` one is not downloaded."""
    for single in (WEIGHTS_FILE, TORCH_FILE) if revision else ():
        index = folder / f"{single}.index.json"
        shards = read_json(index).get("weight_map", {}) if index.exists() else {}
        files = {file for tensor, file in shards.items() if wanted(tensor)} if shards else {single}
        if not (folder / single).exists() and not all((folder / file).exists() for file in files):
            fetch(name, tuple(map(glob.escape, {single, *files})), revision, quiet=False)  # The index may be stale.
        if shards or (folder / single).exists():
            break
    return open_tensors(folder, wanted)


def tensor_shapes(name: PathLike, folder: Path, revision: str | None) -> dict[str, tuple[int, ...]]:
    """From the files' headers. Safetensors on the Hub are not downloaded for this."""
    if revision is not None and not any(folder.glob("*.safetensors")):
        with contextlib.suppress(Exception):  # If the Hub will not serve a header alone, the download says why.
            files = huggingface_hub.get_safetensors_metadata(str(name).partition("@")[0], revision=revision)
            return {
                key: tuple(one.shape) for file in files.files_metadata.values() for key, one in file.tensors.items()
            }
    return {key: tensor.shape for key, tensor in fetch_tensors(name, folder, revision).items()}


def cause_of(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    first_line = str(cause).strip().partition("\n")[0][:200]
    return f"{type(cause).__name__}: {first_line}"
