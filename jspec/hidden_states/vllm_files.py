"""The files of vLLM's ExampleHiddenStatesConnector, which speculators also stores."""

import bisect
import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.core.protocols import Taps
from jspec.core.settings import Settings
from jspec.hidden_states.checks import check_greedy
from jspec.hidden_states.outside import OutsideSource, ended
from jspec.hidden_states.source import TokenIds
from jspec.models.outline import Outline
from jspec.storage.identity import digest


def read_file(path: Path, rows: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens [T], and these `rows` of its hidden states [T, layers, H]. A link could lead out of the folder."""
    require(not path.is_symlink(), f"{path} is a link, and jspec reads only the files in the folder that you name.")
    try:
        require(path.is_file(), f"There is no file {path}.")
        with safetensors.safe_open(path, "np") as file:
            ids, states = file.get_tensor("token_ids"), file.get_slice("hidden_states")
            require(states.get_shape()[:1] == [ids.size] == [*ids.shape], f"{path} has states for other tokens.")
            return ids, states[rows]
    except (safetensors.SafetensorError, OSError) as error:
        raise JspecError(f"{path} is cut short, or is not a file of hidden states ({error}).") from None


class StoredSource(OutsideSource):
    """A file serves any sample that it begins with, whatever its name. Nothing in the folder is changed."""

    kind = "stored"

    def __init__(self, target: Outline, layers: Taps, folder: Path):
        super().__init__(target, layers)
        self._folder, files, problems = folder, [], []
        for path in sorted(folder.glob("*.safetensors")):
            try:
                ids, first_state = read_file(path, slice(1))
                files.append((_key(ids), zlib.crc32(first_state.tobytes()), path))
            except JspecError as error:
                problems.append(str(error))
        require(files, f"{folder} has no usable .safetensors file of hidden states. {''.join(problems[:1])}")
        if problems:
            warn(f"{len(problems)} files in {folder} are left out. {problems[0]}")
        self._files = sorted(files)  # So those that begin alike lie together.

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"files": self._digest}

    @functools.cached_property
    def _digest(self) -> str:
        return digest([(zlib.crc32(key), first_state) for key, first_state, _ in self._files])

    def streams(self, samples: Sequence[TokenIds]) -> Iterator[np.ndarray]:
        for ids in samples:
            path = self._file_of(ids)
            yield self.checked(read_file(path, slice(len(ids)))[1], len(ids), path)

    def require_samples(self, samples: Iterable[TokenIds]) -> None:
        for ids in samples:
            self._file_of(ids[:-1])

    def _file_of(self, ids: TokenIds) -> Path:
        for _, path in self._beginning_with(ids):
            return path
        raise self._lacking("the sample", ids, "Extract the hidden states of this corpus's own token ids.")

    def replies(self, prompts: Sequence[tuple[list[int], Settings]]) -> Iterator[list[int]]:
        for prompt, settings in prompts:
            stored = (ended(ids[len(prompt) :].tolist(), settings) for ids, _ in self._beginning_with(prompt))
            if (reply := next(filter(None, stored), None)) is None:
                advice = "Store the target's greedy reply, up to its end token or max_new_tokens."
                raise self._lacking("a whole reply to the prompt", prompt, advice)
            check_greedy(self, prompt, reply)
            yield reply

    def _beginning_with(self, ids: TokenIds) -> Iterator[tuple[np.ndarray, Path]]:
        start = _key(ids)
        for place in range(bisect.bisect_left(self._files, (start,)), len(self._files)):
            key, _, path = self._files[place]
            if not key.startswith(start):
                return
            yield np.frombuffer(key, np.int32), path

    def _lacking(self, what: str, ids: TokenIds, advice: str) -> JspecError:
        tokenizer, last = self.target.origin.tokenizer, np.asarray(ids)[-16:].tolist()
        ending = tokenizer.decode(last) if tokenizer else last
        return JspecError(f"No file in {self._folder} holds {what} of {len(ids)} tokens that ends {ending!r}. {advice}")


def _key(ids: TokenIds) -> bytes:
    return np.asarray(ids, np.int32).tobytes()
