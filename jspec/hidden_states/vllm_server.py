"""Hidden states from a vLLM server, which writes a file for each request and leaves it to the client to delete."""

import contextlib
import fcntl
import functools
import itertools
import os
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jspec.common.errors import JspecError, require
from jspec.core.protocols import Taps
from jspec.core.settings import Settings
from jspec.hidden_states.checks import NEAR_TIE
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.outside import OutsideSource, ended
from jspec.hidden_states.source import TokenIds
from jspec.hidden_states.vllm_files import read_file
from jspec.models.outline import Outline
from jspec.servers.client import Endpoint
from jspec.servers.connect import connect
from jspec.servers.server import Server, sampling_fields

IN_FLIGHT = 8  # The most requests at once, and so the most files in the folder.
_PROBES = 16  # The places in a sample at which the server's next token is checked.
_ONE_TOKEN = Settings(max_new_tokens=1)


class ServerSource(OutsideSource):
    kind = "vllm"

    def __init__(self, target: Outline, layers: Taps, config: HiddenStatesConfig, folder: Path):
        super().__init__(target, layers)
        self._config, self._folder = config, folder

    @functools.cached_property
    def _server(self) -> Server:
        """A finished run needs no server, so it is first asked when there is work."""
        config = self._config
        key_variable = config.hidden_states_key or Endpoint.key_variable
        try:
            endpoint = Endpoint(str(config.hidden_states), config.hidden_states_model, key_variable=key_variable)
            server = connect(endpoint, self.target.origin)
        except JspecError as error:  # The same options have other flags here.
            raise JspecError(str(error).replace("--endpoint", "--hidden-states")) from None
        require(server.kind == "vllm", "Only a vLLM server gives hidden states, and this is not one.")
        return server

    def streams(self, samples: Sequence[TokenIds]) -> Iterator[np.ndarray]:
        return (stream for stream, _ in self._ask_each((ids, _ONE_TOKEN) for ids in samples))

    def replies(self, prompts: Sequence[tuple[list[int], Settings]]) -> Iterator[list[int]]:
        return (reply for _, reply in self._ask_each(prompts))

    def check_logits(self, ids: TokenIds) -> None:
        starts = [ids[:end] for end in np.unique(np.linspace(1, len(ids), _PROBES, dtype=int))]
        found = self._ask_each((start, _ONE_TOKEN) for start in starts)
        gaps = [(logits := next(self.logits(stream[-1:]))).max() - logits[token] for stream, (token,) in found]
        wrong = sum(gap > NEAR_TIE for gap in gaps)
        require(
            wrong <= len(gaps) // 8,
            f"At {wrong} of {len(gaps)} places, the server's own next token is not the one that its last hidden state "
            f"gives. Check that it runs {self.target.origin.name}, and that its last layer id is {self.layers[-1]}.",
        )

    def _ask_each(self, prompts: Iterable[tuple[TokenIds, Settings]]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """A pool's own `map` would run far ahead of its reader, and fill the memory."""
        server = self._server
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            futures = (pool.submit(self._ask, server, *prompt) for prompt in prompts)
            running = deque(itertools.islice(futures, IN_FLIGHT))
            while running:
                yield running.popleft().result()
                running.extend(itertools.islice(futures, 1))

    def _ask(self, server: Server, prompt: TokenIds, settings: Settings) -> tuple[np.ndarray, list[int]]:
        """The prompt's residual stream, and the greedy reply."""
        ids, request_id = np.asarray(prompt).tolist(), f"jspec-{uuid.uuid4().hex}"
        body = {
            "model": server.model,
            "prompt": ids,
            "request_id": request_id,  # vLLM names its file by this, so jspec can tell its own files from others'.
            "return_token_ids": True,
            "max_tokens": settings.max_new_tokens,
            **sampling_fields(_ONE_TOKEN),  # Greedy, and with none of the server's default penalties.
            "ignore_eos": True,
            "stop_token_ids": list(settings.end_tokens or ()),
        }

        def read(response: dict[str, Any]) -> tuple[Any, list[int]]:
            choice = response["choices"][0]
            require(choice.get("prompt_token_ids") == ids, "The server ran other token ids than those it was sent.")
            reply = ended(choice["token_ids"], settings)
            require(reply, "The server cut a reply short. Raise its --max-model-len, or lower max_new_tokens.")
            return (response.get("kv_transfer_params") or {}).get("hidden_states_path"), reply or []

        try:
            named, reply = server.client.call("completions", body, read)
            path = self._own_file(named, request_id)
            self._wait_for_writer(path)
            stored_ids, stream = read_file(path)
        finally:  # A try that timed out may have left a file too.
            for leftover in self._folder.glob(f"*{request_id}*"):
                leftover.unlink(missing_ok=True)
        require(stored_ids.tolist() == ids, "The server stored the hidden states of other tokens than it was sent.")
        return self.checked(stream, len(ids), "the server"), reply

    def _own_file(self, named: Any, request_id: str) -> Path:
        """Only the file's name is taken from the server, which may also see the folder under another path."""
        require(
            isinstance(named, str),
            "The server wrote no hidden states. Start vLLM with the method extract_hidden_states and with "
            "ExampleHiddenStatesConnector, as docs/hidden_states.md shows.",
        )
        name, quoted = PurePosixPath(named).name, self._server.client.quoted(named)
        require(request_id in name, f"The server names {quoted}, which is not this request's file. It is left alone.")
        require(
            any(os.path.lexists(self._folder / f"{name}{ending}") for ending in ("", ".lock")),
            f"The server wrote {quoted}, which is not in {self._folder}. Set hidden_states_folder to its "
            "shared_storage_path, and leave its use_synchronization_lock on.",
        )
        return self._folder / name

    def _wait_for_writer(self, path: Path) -> None:
        """The response can come before the file is written. Until it is, the server holds a lock beside it."""
        seconds = self._server.client.endpoint.timeout
        deadline = time.monotonic() + seconds
        try:
            lock = os.open(f"{path}.lock", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise JspecError(
                f"Cannot open {path}.lock ({error.strerror}). Leave the server's use_synchronization_lock on."
            ) from None
        with open(lock):
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                time.sleep(0.005)
        raise JspecError(f"The server has not finished {path} after {seconds:g} seconds. Check its log and its disk.")
