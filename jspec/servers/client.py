"""Requests to a server, with retries. No message shows its key."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests

from jspec.common.errors import JspecError, require

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 30, 300  # Seconds between tries.


@dataclass(frozen=True)
class Endpoint:
    """A server that runs the target behind OpenAI's API. Neither its address nor its key is ever stored."""

    url: str
    """The address of a server that runs the target, such as http://localhost:8000/v1."""
    model: str | None = None
    """The name that it serves the target under. The default is its only model, or the target's name."""
    concurrency: int = 32
    """Requests in flight at once."""
    timeout: float = 600.0
    """Seconds of silence after which a request is given up and tried again."""
    retries: int = 5
    """Further tries for each request, with growing waits, before the run stops."""
    key_variable: str = "OPENAI_API_KEY"
    """The environment variable that holds its key, if it needs one."""

    def __post_init__(self) -> None:
        require(
            self.url.lower().startswith(("http://", "https://")), "An endpoint must begin with http:// or https://."
        )
        require(1 <= self.concurrency <= 1000, f"concurrency must be from 1 to 1000, not {self.concurrency}.")
        require(self.timeout > 0 and self.retries >= 0, "timeout must be above 0, and retries 0 or more.")


class Refused(JspecError):
    """The server rejects this request, as when it is too long. It may take others."""


class Unavailable(JspecError):
    """Every try of a request failed."""


class TryAgain(Exception):
    """A failure that may pass, perhaps after the `wait` in seconds that the server asks for."""

    def __init__(self, cause: str, wait: int = 0):
        super().__init__(cause)
        self.wait = wait


class Client:
    """Threads may share it. Setting `closed` ends their retries."""

    def __init__(self, endpoint: Endpoint):
        self.endpoint, self.closed = endpoint, threading.Event()
        self._key = os.environ.get(endpoint.key_variable, "").strip()
        url = endpoint.url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = url if urlsplit(url).path else f"{url}/v1"

    def call(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        """What `read` makes of the JSON that comes back. With no `body`, the request is a GET."""
        import tenacity

        tries, growing = self.endpoint.retries + 1, tenacity.wait_exponential(_FIRST_WAIT, _LONGEST_WAIT)
        with_retries = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TryAgain),
            stop=tenacity.stop_after_attempt(tries) | tenacity.stop_when_event_set(self.closed),
            wait=lambda state: max(growing(state), state.outcome.exception().wait),  # type: ignore[union-attr]
            reraise=True,
        )
        try:
            return with_retries(self.call_once, path, body, read)
        except TryAgain as cause:
            raise Unavailable(
                f"The server failed {tries} times in a row ({cause}). The same command goes on from what is stored."
            ) from None

    def call_once(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        try:
            response = requests.request(
                "GET" if body is None else "POST",
                f"{self._base}/{path}",
                json=body,
                headers={"Authorization": f"Bearer {self._key or 'none'}"},
                timeout=self.endpoint.timeout,
            )
        except requests.RequestException as error:
            raise TryAgain(self._without_key(str(error))) from None
        self._check_status(response)
        try:
            return read(response.json())
        except JspecError:
            raise
        except (ValueError, AttributeError, LookupError, TypeError):
            raise TryAgain("not a whole reply") from None

    def _check_status(self, response: requests.Response) -> None:
        if response.ok:
            return
        status, cause = response.status_code, self._without_key(f"status {response.status_code}: {response.text}")
        if status in (400, 413, 422):
            raise Refused(cause)
        if status in (408, 409, 429) or status >= 500:
            asked = response.headers.get("retry-after", "")
            raise TryAgain(cause, min(int(asked), _LONGEST_ASKED_WAIT) if asked.isdecimal() else 0)
        if status in (401, 403):
            raise JspecError(f"The server refuses the key (status {status}). Set {self.endpoint.key_variable}.")
        raise JspecError(f"The server responds with {cause}. Check --endpoint and --endpoint-model.")

    def _without_key(self, text: str) -> str:
        return (text.replace(self._key, "***") if self._key else text)[:200]
