"""Replies from a server that speaks OpenAI's API, such as vLLM or SGLang."""

import os
import queue
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.core.settings import Settings
from jspec.corpus.questions import Answer, Question
from jspec.data.messages import for_openai, read_messages
from jspec.data.replies import exchange, reply_end
from jspec.data.segments import SegmentEncoder
from jspec.data.tally import BadRow
from jspec.models.model import Model
from jspec.models.tokenizer import Message, assistant, user
from jspec.storage.identity import digest

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30  # Seconds between tries.


@dataclass(frozen=True)
class Endpoint:
    """A server that runs the target behind OpenAI's API. Neither its address nor its key is ever stored."""

    url: str
    """Such as http://localhost:8000/v1."""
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


class _Unusable(Exception):
    """A response that came, but is not a whole reply."""


class _GaveUp(JspecError):
    def __init__(self, tries: int, cause: str):
        super().__init__(
            f"The server failed {tries} times in a row ({cause}). The same command goes on from what is stored."
        )
        self.cause = cause


class ServerAnswerer:
    def __init__(self, endpoint: Endpoint, target: Model):
        import openai  # Slow to import.

        self._endpoint, self._target, self.capacity = endpoint, target, endpoint.concurrency
        self._key, self._model = os.environ.get(endpoint.key_variable, "").strip(), endpoint.model
        self._ends = {calls: reply_end(target, calls) for calls in (False, True)}
        url = endpoint.url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._client = openai.OpenAI(
            base_url=url if urlsplit(url).path else f"{url}/v1",
            api_key=self._key or "none",
            timeout=endpoint.timeout,
            max_retries=0,  # Its own retries would miss a reply that is cut off.
        )
        self._done: queue.SimpleQueue[tuple[Hashable, Any]] = queue.SimpleQueue()
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()

    def submit(self, question: Question) -> Hashable:
        self._model, ticket = self._model or self._served_model(), object()

        def work() -> None:
            try:
                self._done.put((ticket, self._answer_or_blame(question)))
            except Exception as error:
                self._done.put((ticket, error))

        threading.Thread(target=work, daemon=True).start()  # So that Ctrl-C need not wait for a stalled request.
        return ticket

    def finished(self) -> list[tuple[Hashable, Answer]]:
        ticket, result = self._done.get()
        if isinstance(result, Exception):
            raise result
        return [(ticket, result)]

    def _answer_or_blame(self, question: Question) -> Answer:
        """A request that always fails is left out if the server answers another, or it would block every later run."""
        try:
            return self._patiently(lambda: self._ask(question))
        except _GaveUp as failure:
            messages = question.messages and [user("Hi")]
            probe = Question(0, 0, self._target.tokenizer.encode_chat("Hi"), Settings(max_new_tokens=1), messages)
            try:
                self._ask(probe)
            except Exception:
                raise failure from None
            return Answer([], assistant(""), refusal=failure.cause)

    def _served_model(self) -> str:
        names = self._patiently(lambda: [model.id for model in self._client.models.list()])
        require(isinstance(names, list), "The server does not list its models. Name one with --endpoint-model.")
        own = self._target.origin.name.partition("@")[0]
        require(own in names or len(names) == 1, f"The server has the models {names}. Choose with --endpoint-model.")
        if own not in names and names[0].rstrip("/").rpartition("/")[2] != own.rstrip("/").rpartition("/")[2]:
            warn(f"The server's model is named {names[0]}, and the target {own}. They are taken to be the same.")
        return own if own in names else names[0]

    def _patiently(self, request: Any) -> Any:
        import openai

        for attempt in range(self._endpoint.retries + 1):
            wait = min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT)
            try:
                return request()
            except openai.APIStatusError as error:
                cause = self._without_key(f"status {error.status_code}: {error.message}")
                if error.status_code in (400, 413, 422):  # This request is at fault, as when it is too long.
                    return Answer([], assistant(""), refusal=cause)
                require(
                    error.status_code not in (401, 403),
                    f"The server refuses the key (status {error.status_code}). Set {self._endpoint.key_variable}.",
                )
                require(
                    error.status_code in (408, 409, 429) or error.status_code >= 500,
                    f"The server answers with {cause}. Check --endpoint and --endpoint-model.",
                )
                asked = error.response.headers.get("retry-after", "")
                wait = max(wait, min(int(asked), 10 * _LONGEST_WAIT)) if asked.isdecimal() else wait
            except (openai.APIError, _Unusable, ValueError, AttributeError, LookupError, TypeError) as error:
                cause = self._without_key(
                    str(error) if isinstance(error, openai.APIError | _Unusable) else "not a whole reply"
                )
            if attempt < self._endpoint.retries:
                time.sleep(wait)
            if self._closed.is_set():
                break
        raise _GaveUp(self._endpoint.retries + 1, cause.rstrip("."))

    def _without_key(self, text: str) -> str:
        return (text.replace(self._key, "***") if self._key else text)[:200]

    def _ask(self, question: Question) -> Answer:
        settings, tokenizer = question.settings, self._target.tokenizer
        body: dict[str, Any] = {
            "model": self._model,
            "max_tokens": settings.max_new_tokens,
            "seed": int(digest([settings.seed, question.index, question.turn])[:7], 16),
            # These are sent even when they are off, or a server would apply the model's generation_config.json.
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k or -1,
            "repetition_penalty": settings.repetition_penalty,
            # Special tokens may mark the reasoning or be stop strings, and are part of what the target writes.
            "skip_special_tokens": False,
        }
        optional: dict[str, Any] = {"stop": settings.stop, "stop_token_ids": settings.end_tokens}
        if is_chat := question.messages is not None and tokenizer.template is not None:
            options = tokenizer.with_thinking(question.options)
            optional |= {"tools": options.pop("tools", None), "chat_template_kwargs": options}
            body["messages"] = [for_openai(message) for message in tokenizer.with_system(question.messages or ())]
        else:
            body["prompt"] = question.ids
        body |= {key: value for key, value in optional.items() if value}
        response: Any = self._client.post("/chat/completions" if is_chat else "/completions", body=body, cast_to=object)
        choice = response["choices"][0]
        said, reason = choice["message"] if is_chat else {"content": choice["text"]}, choice["finish_reason"]
        if reason not in ("stop", "length", "tool_calls"):
            raise _Unusable(f"a reply ended with {reason!r}")
        if (response.get("usage") or {}).get("prompt_tokens") not in (None, 0, len(question.ids)):
            warn("The server counts other prompt tokens than jspec. Does it have the same chat template?", once=True)
        stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's name, and SGLang's.
        try:
            return self._answer(question, said, reason == "length", stop)
        except BadRow as fault:
            return Answer([], assistant(""), refusal=str(fault))

    def _answer(self, question: Question, said: dict[str, Any], was_cut: bool, stop: str | int | None) -> Answer:
        """Put back together what the server took apart. `stop` is the string or the token that it stopped at."""
        tokenizer, content = self._target.tokenizer, said.get("content") or ""
        encoder = SegmentEncoder(tokenizer, self._target.end_tokens)
        stop_text = stop if isinstance(stop, str) else ""
        message: Message | None = None
        if question.messages and any(said.get(key) for key in ("reasoning_content", "reasoning", "tool_calls")):
            # A reply that was cut in its reasoning has no content, which a stored one may not lack.
            message = {**read_messages([user("a"), {**said, **assistant("a")}], "the reply")[1], "content": content}
            context, text, *_ = exchange(tokenizer, question.messages, message, question.options, encoder.end_texts)
            last = (content or message.get("reasoning_content", "")).strip()
            if (was_cut or stop_text) and last and last in text:
                text = text[: text.rindex(last) + len(last)]
        else:
            context, text = tokenizer.decode(question.ids, special=True), content
        # A server that hides special tokens, or parses them away, cannot stop at one.
        if met := [(text.index(one), one) for one in question.settings.stop if one in text]:
            text, stop_text, was_cut, message = text[: min(met)[0]], min(met)[1], False, None
        ids = list(encoder.continuation(context, text + stop_text)) if text + stop_text else []
        if ids and not (was_cut or stop_text):
            ids = list(encoder.ended(ids, stop if isinstance(stop, int) else self._ends[bool(said.get("tool_calls"))]))
        if message is None:
            message = tokenizer.reply_in(question.ids, ids, tokenizer.without_special_tokens(text))
        return Answer(ids, message, was_cut)
