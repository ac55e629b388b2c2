"""Any other server that speaks OpenAI's API. It is sent messages and returns text, which is tokenised again."""

from collections.abc import Mapping
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import require
from jspec.core.settings import Settings
from jspec.data.messages import for_openai, read_messages
from jspec.data.replies import exchange, reply_end
from jspec.data.segments import SegmentEncoder
from jspec.data.tally import BadRow
from jspec.data.turn import Reply, Turn
from jspec.models.tokenizer import Message, assistant, user
from jspec.servers.client import Refused
from jspec.servers.server import Json, Server, finished_choice, sampling_fields, seed_of


class OpenAI(Server):
    kind = "openai"

    def check_settings(self, settings: Settings) -> None:
        for name in ("top_k", "repetition_penalty", "end_tokens"):
            require(
                getattr(settings, name) == getattr(Settings, name),
                f"OpenAI's API has no {name}, so this server may ignore it. Leave it out, or give the address of "
                "vLLM, SGLang or llama-server itself.",
            )

    def request(self, turn: Turn) -> tuple[str, Json]:
        """Stop strings are not sent: the response would not say whether one of them, or an end token, ended it."""
        tokenizer, settings = self.tokenizer, turn.settings
        body = {"model": self.model, "max_tokens": settings.max_new_tokens, "seed": seed_of(turn)}
        body |= sampling_fields(settings)
        if turn.messages is None or tokenizer.template is None or not tokenizer.has_own_template:
            return "completions", body | {"prompt": turn.ids}
        variables = tokenizer.with_thinking(turn.variables)
        optional = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
        body["messages"] = [for_openai(message) for message in tokenizer.with_system(turn.messages)]
        return "chat/completions", body | {key: value for key, value in optional.items() if value}

    def read(self, response: Json) -> tuple[Any, bool]:
        """The new message, and whether a limit on length ended it."""
        choice = finished_choice(self.client, response)
        return choice.get("message") or {"content": choice["text"]}, choice["finish_reason"] == "length"

    def _reply(self, turn: Turn, fields: Mapping[str, Any]) -> Reply:
        path, body = self.request(turn)
        try:
            return self.client.call(path, body | dict(fields), lambda response: self._put_together(turn, response))
        except BadRow as fault:
            raise Refused(self.client.quoted(fault)) from None

    def _put_together(self, turn: Turn, response: Json) -> Reply:
        """The tokens that the target wrote, from what the server made of them."""
        if (response.get("usage") or {}).get("prompt_tokens") not in (None, 0, len(turn.ids)):
            warn("The server counts other prompt tokens than jspec. Does it have the same chat template?", once=True)
        (said, was_cut), tokenizer = self.read(response), self.tokenizer
        encoder, content = SegmentEncoder(tokenizer, self.origin.end_tokens), said.get("content") or ""
        message: Message | None = None
        if turn.messages and any(said.get(key) for key in ("reasoning_content", "reasoning", "tool_calls")):
            # A reply that was cut in its reasoning has no content, which a stored one may not lack.
            message = {**read_messages([user("a"), {**said, **assistant("a")}], "the reply")[1], "content": content}
            context, text, *_ = exchange(tokenizer, turn.messages, message, turn.variables, encoder.end_texts)
            last = (content or message.get("reasoning_content", "")).strip()
            if was_cut and last and last in text:
                text = text[: text.rindex(last) + len(last)]
        else:
            context, text = tokenizer.decode(turn.ids, special=True), content
        stop = ""
        if met := [(text.index(one), one) for one in turn.settings.stop if one in text]:
            text, stop, was_cut, message = text[: min(met)[0]], min(met)[1], False, None
        ids = list(encoder.continuation(context, text + stop)) if text + stop else []
        if ids and not (was_cut or stop):
            end = response["choices"][0].get("stop_reason") or response["choices"][0].get("matched_stop")
            end = end if isinstance(end, int) else reply_end(self.origin, bool(said.get("tool_calls")))
            ids = list(encoder.ended(ids, end))
        text = tokenizer.without_special_tokens(text)
        return Reply(ids, message or tokenizer.reply_in(turn.ids, ids, text), was_cut, None, text, [response])
