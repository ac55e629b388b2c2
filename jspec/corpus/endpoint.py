"""Replies from a server that speaks OpenAI's API, such as vLLM or SGLang."""

import queue
from multiprocessing.pool import ThreadPool
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.core.settings import Settings
from jspec.corpus.conversation import Reply, Turn
from jspec.data.messages import for_openai, read_messages
from jspec.data.replies import exchange, reply_end
from jspec.data.segments import SegmentEncoder
from jspec.data.tally import BadRow
from jspec.models.outline import Outline
from jspec.models.tokenizer import Message, assistant, user
from jspec.servers.client import Client, Endpoint, Refused, TryAgain, Unavailable
from jspec.storage.identity import digest


class ServerReplier:
    def __init__(self, endpoint: Endpoint, target: Outline):
        self._client, self._target, self._model = Client(endpoint), target, endpoint.model
        self._ends = {calls: reply_end(target, calls) for calls in (False, True)}
        self.capacity = endpoint.concurrency
        self._pool = ThreadPool(self.capacity)  # Unlike an executor, it lets Ctrl-C leave a stalled request behind.
        self._done: queue.SimpleQueue[tuple[Turn, Reply] | BaseException] = queue.SimpleQueue()

    def close(self) -> None:
        self._client.closed.set()
        self._pool.terminate()

    def submit(self, turn: Turn) -> None:
        self._model = self._model or self._served_model()
        self._pool.apply_async(self._reply_or_skip, [turn], callback=self._done.put, error_callback=self._done.put)

    def finished(self) -> list[tuple[Turn, Reply]]:
        if isinstance(result := self._done.get(), BaseException):
            raise result
        return [result]

    def _reply_or_skip(self, turn: Turn) -> tuple[Turn, Reply]:
        """A request that always fails is left out if the server takes another, or it would block every later run."""
        try:
            return turn, self._client.call(*self._request(turn), lambda response: self._read(turn, response))
        except (Refused, BadRow, Unavailable) as failure:
            if isinstance(failure, Unavailable) and not self._is_up(turn):
                raise
            return turn, Reply([], assistant(""), failure=str(failure))

    def _is_up(self, failed: Turn) -> bool:
        ids, messages = self._target.tokenizer.encode_chat("Hi"), failed.messages and [user("Hi")]
        probe = Turn(0, 0, ids, Settings(max_new_tokens=1), messages)
        try:
            return self._client.call_once(*self._request(probe), lambda response: bool(self._read(probe, response)))
        except (TryAgain, JspecError):
            return False

    def _served_model(self) -> str:
        names = self._client.call("models", None, lambda response: [model["id"] for model in response["data"]])
        own = self._target.origin.name.partition("@")[0]
        require(own in names or len(names) == 1, f"The server has the models {names}. Choose with --endpoint-model.")
        if own not in names and names[0].rstrip("/").rpartition("/")[2] != own.rstrip("/").rpartition("/")[2]:
            warn(f"The server's model is named {names[0]}, and the target {own}. They are taken to be the same.")
        return own if own in names else names[0]

    def _request(self, turn: Turn) -> tuple[str, dict[str, Any]]:
        settings, tokenizer = turn.settings, self._target.tokenizer
        body: dict[str, Any] = {
            "model": self._model,
            "max_tokens": settings.max_new_tokens,
            "seed": int(digest([settings.seed, turn.index, turn.number])[:7], 16),
            # These are sent even when they are off, or a server would apply the model's generation_config.json.
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k or -1,
            "repetition_penalty": settings.repetition_penalty,
            # Special tokens may mark the reasoning or be stop strings, and are part of what the target writes.
            "skip_special_tokens": False,
        }
        optional: dict[str, Any] = {"stop": settings.stop, "stop_token_ids": settings.end_tokens}
        if is_chat := turn.messages is not None and tokenizer.template is not None:
            variables = tokenizer.with_thinking(turn.variables)
            optional |= {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
            body["messages"] = [for_openai(message) for message in tokenizer.with_system(turn.messages or ())]
        else:
            body["prompt"] = turn.ids
        body |= {key: value for key, value in optional.items() if value}
        return "chat/completions" if is_chat else "completions", body

    def _read(self, turn: Turn, response: dict[str, Any]) -> Reply:
        choice = response["choices"][0]
        said, reason = choice.get("message") or {"content": choice["text"]}, choice["finish_reason"]
        if reason not in ("stop", "length", "tool_calls"):
            raise TryAgain(f"a reply ended with {reason!r}")
        if (response.get("usage") or {}).get("prompt_tokens") not in (None, 0, len(turn.ids)):
            warn("The server counts other prompt tokens than jspec. Does it have the same chat template?", once=True)
        stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's name, and SGLang's.
        return self._reply(turn, said, reason == "length", stop)

    def _reply(self, turn: Turn, said: dict[str, Any], was_cut: bool, stop: str | int | None) -> Reply:
        """Put back together what the server took apart. `stop` is the string or the token that it stopped at."""
        tokenizer, content = self._target.tokenizer, said.get("content") or ""
        encoder = SegmentEncoder(tokenizer, self._target.end_tokens)
        stop_text = stop if isinstance(stop, str) else ""
        message: Message | None = None
        if turn.messages and any(said.get(key) for key in ("reasoning_content", "reasoning", "tool_calls")):
            # A reply that was cut in its reasoning has no content, which a stored one may not lack.
            message = {**read_messages([user("a"), {**said, **assistant("a")}], "the reply")[1], "content": content}
            context, text, *_ = exchange(tokenizer, turn.messages, message, turn.variables, encoder.end_texts)
            last = (content or message.get("reasoning_content", "")).strip()
            if (was_cut or stop_text) and last and last in text:
                text = text[: text.rindex(last) + len(last)]
        else:
            context, text = tokenizer.decode(turn.ids, special=True), content
        # A server that hides special tokens, or parses them away, cannot stop at one.
        if met := [(text.index(one), one) for one in turn.settings.stop if one in text]:
            text, stop_text, was_cut, message = text[: min(met)[0]], min(met)[1], False, None
        ids = list(encoder.continuation(context, text + stop_text)) if text + stop_text else []
        if ids and not (was_cut or stop_text):
            ids = list(encoder.ended(ids, stop if isinstance(stop, int) else self._ends[bool(said.get("tool_calls"))]))
        if message is None:
            message = tokenizer.reply_in(turn.ids, ids, tokenizer.without_special_tokens(text))
        return Reply(ids, message, was_cut)
