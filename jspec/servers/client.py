"""Requests to a server, with retries. No message shows its key."""

import base64
import functools
import json
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, urlsplit

import requests

from jspec.common.errors import JspecError, require

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 30, 300  # Seconds between tries.
_CONNECT_SECONDS = 20
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")


@dataclass(frozen=True)
class Endpoint:
    """A server that runs the target behind OpenAI's API. Neither its address nor its key is ever stored."""

    url: str = field(repr=False)  # It may hold a key.
    """The address of a server that runs the target, such as http://localhost:8000/v1."""
    model: str | None = None
    """The name that it serves the target under. The default is its only model, or the target's name."""
    concurrency: int = 32
    """The most requests in flight at once."""
    timeout: float = 600.0
    """Seconds of silence after which a request is given up and tried again."""
    retries: int = 5
    """Further tries for each request, with growing waits, before the run stops."""
    key_variable: str = "OPENAI_API_KEY"
    """The environment variable that holds its key, if it needs one."""

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url.strip())
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        require(is_url, "An endpoint must begin with http:// or https:// and a host, as in http://localhost:8000/v1.")
        require(1 <= self.concurrency <= 1000, f"concurrency must be from 1 to 1000, not {self.concurrency}.")
        require(self.timeout > 0 and self.retries >= 0, "timeout must be above 0, and retries 0 or more.")
        check_key_variable(self.key_variable, "key_variable")


def check_key_variable(name: str, option: str) -> None:
    """Messages and stored options show the name, so a key that was given in its place must go no further."""
    require(
        name in os.environ or re.fullmatch(r"[A-Z_][A-Z0-9_]*", name),
        f"{option} takes the name of an environment variable, such as MY_KEY, and not the key itself.",
    )


class Refused(JspecError):
    """The server rejects this request, as when it is too long. It may take others."""


class NotFound(JspecError):
    """The server has no such path or model."""


class Unavailable(JspecError):
    """Every try of a request failed, the last for this `cause`."""

    def __init__(self, address: str, tries: int, cause: str):
        super().__init__(
            f"The server at {address} failed {tries} time{'s in a row' * (tries > 1)}: {cause}. "
            "Once it works, the same command goes on from what is stored."
        )
        self.cause = cause


class TryAgain(Exception):
    """A failure that may pass, perhaps after the `wait` in seconds that the server asks for."""

    def __init__(self, cause: str, wait: int = 0):
        super().__init__(cause)
        self.wait = wait


class Client:
    """Threads may share it. Setting `closed` ends their retries."""

    def __init__(self, endpoint: Endpoint):
        self.endpoint, self.closed = endpoint, threading.Event()
        url, key = urlsplit(endpoint.url.strip()), os.environ.get(endpoint.key_variable, "").strip()
        require(key.isascii() and key.isprintable(), f"{endpoint.key_variable} holds characters that no key has.")
        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/completion").removesuffix("/chat")
        self._base, self._query = self.address + (path or "/v1"), url.query
        user, password = unquote(url.username or ""), unquote(url.password or "")
        login = base64.b64encode(f"{user}:{password}".encode()).decode() if user or password else ""
        is_named = endpoint.key_variable != Endpoint.key_variable
        require(not (login and is_named), "A request carries either the URL's login or key_variable's key. Give one.")
        self._authorization = f"Basic {login}" if login else f"Bearer {key or 'none'}"
        # The default variable often holds a key for OpenAI itself, which a plain-HTTP server gets only by asking.
        self._sends_key = bool(login) or not key or is_named or url.scheme == "https"
        # A proxy would be handed the key, and would look for the server on its own machine.
        self._proxies = {"no_proxy": url.hostname or ""} if _LOOPBACK.fullmatch(url.hostname or "") else {}
        in_query = [part.split("=", 1)[-1] for part in url.query.split("&")]
        self._secrets = _as_echoed(key, login, password or user, *in_query, *map(unquote_plus, in_query))

    def call(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        """What `read` makes of the JSON that comes back. With no `body`, the request is a GET.

        `path` lies under /v1, unless it begins with a slash. If `read` finds the JSON incomplete, that is a failed try.
        """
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
            raise Unavailable(self.address, tries, str(cause)) from None

    def call_once(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        url = self._base.removesuffix("/v1") + path if path.startswith("/") else f"{self._base}/{path}"
        timeout, sends_key = self.endpoint.timeout, self._sends_key
        try:
            response = requests.request(
                "GET" if body is None else "POST",
                url,
                params=self._query,
                json=body,
                auth=functools.partial(_authorised, self._authorization if sends_key else "Bearer none"),
                proxies=dict(self._proxies),
                timeout=(min(timeout, _CONNECT_SECONDS), timeout),
            )
        except requests.RequestException as error:  # Its own text has the whole URL.
            raise TryAgain(_cause_of(error, timeout)) from None
        if response.status_code in (401, 403) and not sends_key:
            self._sends_key = True
            return self.call_once(path, body, read)
        self._check_status(response)
        try:
            return read(response.json())
        except JspecError:
            raise
        except (ValueError, AttributeError, LookupError, TypeError):
            raise TryAgain("its response is cut off, or not what its API promises") from None

    def _check_status(self, response: requests.Response) -> None:
        if response.ok:
            return
        status, cause = response.status_code, f"status {response.status_code}: {self.quoted(response.text)}"
        if status in (400, 413, 422):
            raise Refused(cause)
        if status in (408, 409, 429) or status >= 500:
            asked = response.headers.get("retry-after", "")
            raise TryAgain(cause, min(int(asked), _LONGEST_ASKED_WAIT) if asked.isdecimal() else 0)
        if status in (401, 403):
            raise JspecError(f"The server refuses the key (status {status}). Set {self.endpoint.key_variable}.")
        kind = NotFound if status in (404, 405) else JspecError
        raise kind(f"The server responds with {cause}. Check --endpoint and --endpoint-model.")

    def quoted(self, said: Any) -> str:
        """What a server said, short and with no key in it."""
        text = str(said)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300]


def _authorised(value: str, request: requests.PreparedRequest) -> requests.PreparedRequest:
    """A plain header would lose to a login in ~/.netrc. requests drops it at a redirect to another host or port."""
    request.headers["Authorization"] = value
    return request


def _as_echoed(*secrets: str) -> list[str]:
    """Each as it is, and as a URL or JSON writes it. The longest come first, since one may hold another."""
    escaped = {json.dumps(secret)[1:-1] for secret in secrets}
    forms = {*secrets, *escaped, *(one.replace("/", "\\/") for one in escaped), *(quote(one, "") for one in secrets)}
    return sorted(filter(None, forms), key=len, reverse=True)


def _cause_of(error: requests.RequestException, timeout: float) -> str:
    if isinstance(error, requests.ReadTimeout) or "Read timed out" in str(error):
        return f"it was silent for {timeout:g} seconds, so raise --timeout or lower --concurrency"
    if isinstance(error, requests.exceptions.ChunkedEncodingError) or "Connection aborted" in str(error):
        return "it cut the connection off before its response was whole"
    if isinstance(error, requests.exceptions.SSLError):
        return "no secure connection could be made, so check its certificate, or use http://"
    return f"it cannot be reached ({type(error).__name__}), so check that it is running"
