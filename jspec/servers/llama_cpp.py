"""llama.cpp's llama-server, through its own /completion, since its OpenAI paths take other names and hide the ids."""

import math
from typing import Any

from jspec.common.errors import require
from jspec.data.turn import Turn
from jspec.servers.client import Refused
from jspec.servers.server import Json, Server, seed_of


class LlamaCpp(Server):
    kind = "llama.cpp"

    @property
    def context_length(self) -> int | None:
        return self.card.get("meta", {}).get("n_ctx")

    @property
    def hidden_size(self) -> int | None:
        return self.card.get("meta", {}).get("n_embd")

    def detokenize(self, ids: list[int]) -> str:
        if max(ids) >= self.card.get("meta", {}).get("n_vocab", math.inf):  # It would fail on such an id.
            return ""
        return self.client.call("/detokenize", {"model": self.model, "tokens": ids}, lambda found: found["content"])

    def request(self, turn: Turn) -> tuple[str, Json]:
        """It has no field for end tokens, so a reply runs on to one of the model's own, and is cut afterwards."""
        settings = turn.settings
        return "/completion", {
            "model": self.model,
            "prompt": turn.ids,
            "n_predict": settings.max_new_tokens,
            "seed": seed_of(turn),
            "stop": settings.stop,
            "return_tokens": True,
            # Its default chain has more samplers, and applies the temperature last.
            "samplers": ["penalties", "temperature", "top_k", "top_p"],
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "repeat_penalty": settings.repetition_penalty,
            "repeat_last_n": len(turn.ids) + settings.max_new_tokens,
            # These are off, whatever the server was started with.
            **dict.fromkeys(["min_p", "presence_penalty", "frequency_penalty", "dynatemp_range", "mirostat"], 0),
            "ignore_eos": False,
        }

    def read(self, response: Json) -> tuple[Any, bool]:
        require(
            response["model"] in (self.model, *self.card.get("aliases", ())),
            f"The server now runs {self.client.quoted(response['model'])}, and no longer the model that it began with.",
        )
        length = response["tokens_evaluated"] + len(response["tokens"])
        if response["truncated"] and length > (self.context_length or 0):  # With --context-shift.
            raise Refused("the server dropped part of the prompt to make room for the reply")
        return response["tokens"], response["stop_type"] == "limit"
