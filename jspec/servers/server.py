"""What every kind of server has in common. One that exchanges token ids differs only in its names for things."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from jspec.common.errors import JspecError, require
from jspec.core.settings import Settings
from jspec.data.turn import Reply, Turn
from jspec.models.origin import Origin
from jspec.models.text_stream import TextStream
from jspec.models.tokenizer import Tokenizer, assistant, user
from jspec.servers.client import Client, Refused, TryAgain, Unavailable
from jspec.storage.identity import digest

Json = dict[str, Any]


class Server:
    """Made by `connect`. `card` is its model's entry in /v1/models. Threads may share it."""

    kind: ClassVar[str]
    is_serial: ClassVar[bool] = False  # It takes one request at a time, and others would time out while they wait.

    def __init__(self, client: Client, card: Json, origin: Origin, vocab_size: int | None = None):
        self.client, self.card, self.origin, self._vocab_size = client, card, origin, vocab_size or math.inf
        self.model: str = card["id"]

    @property
    def context_length(self) -> int | None:
        return self.card.get("max_model_len")

    @property
    def hidden_size(self) -> int | None:
        return None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.origin.require_tokenizer("text")

    def check_settings(self, settings: Settings) -> None:
        """Refuse a setting that this kind of server would ignore, or apply otherwise than jspec."""

    def detokenize(self, ids: list[int]) -> str | None:
        """Their text by the server's tokenizer. None if it has no way to say."""
        return None

    def source(self) -> str:
        """The name or path that it loaded its model from."""
        return self.card.get("root") or self.model

    def reply(self, turn: Turn, fields: Mapping[str, Any] | None = None) -> Reply:
        """`fields` are added to the request. If only this turn is at fault, the reply has a `failure`."""
        self.check_settings(turn.settings)
        try:
            return self._reply(turn, fields or {})
        except Refused as refusal:
            return Reply.failed(str(refusal))
        except Unavailable as error:
            # A request that always fails would otherwise block every later run.
            if self.client.closed.is_set() or not self._is_up(turn):
                raise
            return Reply.failed(error.cause)

    def _is_up(self, failed: Turn) -> bool:
        probe = Turn(0, 0, failed.ids[:1], Settings(max_new_tokens=1))
        if failed.messages:
            probe = replace(probe, ids=self.tokenizer.encode_chat("Hi"), messages=[user("Hi")])
        with contextlib.suppress(TryAgain, JspecError):
            return self.client.call_once(*self.request(probe), lambda response: bool(self.read(response)))
        return False

    def request(self, turn: Turn) -> tuple[str, Json]:
        """The path and the body, here of OpenAI's completions with the fields that vLLM and SGLang add."""
        settings = turn.settings
        return "completions", {
            "model": self.model,
            "prompt": turn.ids,
            "max_tokens": settings.max_new_tokens,
            "seed": seed_of(turn),
            "stop": settings.stop,
            "stop_token_ids": settings.ending_with(self.origin.end_tokens).end_tokens,
            "return_token_ids": True,
            **sampling_fields(settings),
        }

    def read(self, response: Json) -> tuple[Any, bool]:
        """The new token ids, and whether a limit on length ended them."""
        choice = finished_choice(self.client, response)
        require(
            choice.get("token_ids") is not None,
            f"This version of {self.kind} returns no token ids. Upgrade it to one that has return_token_ids.",
        )
        return choice["token_ids"], choice["finish_reason"] == "length"

    def _reply(self, turn: Turn, fields: Mapping[str, Any]) -> Reply:
        """The reply ends by jspec's rules: it is cut where the server ran on, and continued where it stopped early."""
        settings, tokenizer = turn.settings.ending_with(self.origin.end_tokens), self.origin.tokenizer
        stream = TextStream(self.tokenizer, settings.stop) if tokenizer or settings.stop else None
        ids, responses, stopped = list[int](), list[Json](), False
        while not stopped and (room := settings.max_new_tokens - len(ids)):
            id = f"{turn.id} from token {len(ids)}" if ids else turn.id  # A continuation needs other random numbers.
            path, body = self.request(Turn(id, turn.number, turn.ids + ids, replace(settings, max_new_tokens=room)))
            response, new, was_cut = self.client.call(path, body | dict(fields), self._checked)
            responses.append(response)
            for token in new[:room]:
                ids.append(token)
                if stream:
                    stream.add(token)
                if stopped := token in (settings.end_tokens or ()) or bool(stream and stream.stopped):
                    break
            if was_cut and not stopped and len(new) < room:
                raise Refused(
                    f"the server allows only {len(ids)} new tokens after a prompt of {len(turn.ids)}, and "
                    f"{settings.max_new_tokens} were asked for"
                )
        if stream is None:
            return Reply(ids, assistant(""), not stopped, responses=responses)
        stream.close()
        text = "".join(stream.pieces)
        return Reply(ids, self.tokenizer.reply_in(turn.ids, ids, text), not stopped, None, text, responses)

    def _checked(self, response: Json) -> tuple[Json, list[int], bool]:
        ids, was_cut = self.read(response)
        if not all(type(id) is int for id in ids) or not (ids or was_cut):
            raise TryAgain("its reply has no token ids")
        require(
            all(0 <= id < self._vocab_size for id in ids),
            f"The server wrote a token that {self.origin.name} does not have, so it runs another model.",
        )
        return response, ids, was_cut


def seed_of(turn: Turn) -> int:
    """It fits every server's 32 bits."""
    return int(digest([turn.settings.seed, turn.id, turn.number])[:7], 16)


def sampling_fields(settings: Settings) -> Json:
    """All are sent even when they are off, or a server would apply its own defaults or generation_config.json."""
    return {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": settings.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "skip_special_tokens": False,  # They may mark the reasoning, or be stop strings.
    }


def finished_choice(client: Client, response: Json) -> Json:
    choice = response["choices"][0]
    if choice["finish_reason"] not in ("stop", "length", "tool_calls"):
        raise TryAgain(f"a reply ended with {client.quoted(choice['finish_reason'])!r}")
    return choice
