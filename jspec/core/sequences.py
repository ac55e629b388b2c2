"""The text of each batch row, with the rules that end it."""

import hashlib
import json
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.common.errors import require
from jspec.common.pytrees import Record, pick
from jspec.core.sampling import Sampling
from jspec.core.settings import MAX_END_TOKENS, Settings

NO_TOKEN = -1


class Sequences(Record):
    tokens: Int[Array, "B S"]  # The prompt, then the output, then NO_TOKEN.
    length: Int[Array, "B"]
    prompt_length: Int[Array, "B"]
    limit: Int[Array, "B"]  # The row runs while `length` is below this. An end token lowers it.
    end_tokens: Int[Array, "B E"]
    key: UInt32[Array, "B 2"]
    sampling: Sampling
    wants_logprobs: Bool[Array, "B"]

    @classmethod
    def of(
        cls, prompt: Sequence[int], settings: Settings, max_length: int, id: int | str, turn: int,
        reply: Sequence[int] = (),
    ) -> "Sequences":  # fmt: skip
        """A batch of one row, as NumPy arrays. To resume a sample, give its unfinished `reply`."""

        def padded(ids: Sequence[int], size: int) -> np.ndarray:
            return np.pad(np.asarray(ids, np.int32), (0, size - len(ids)), constant_values=NO_TOKEN)

        digest = hashlib.sha256(json.dumps([int(settings.seed), str(id), turn]).encode()).digest()
        sampling = (
            np.float32(settings.temperature),
            np.int32(settings.top_k),
            np.float32(settings.top_p),
            np.float32(settings.repetition_penalty),
        )
        fields: dict = {
            "tokens": padded([*prompt, *reply], max_length),
            "length": np.int32(len(prompt) + len(reply)),
            "prompt_length": np.int32(len(prompt)),
            "limit": np.int32(min(len(prompt) + settings.max_new_tokens, max_length) if len(prompt) else 0),
            "end_tokens": padded(settings.end_tokens or (), MAX_END_TOKENS),
            "key": np.frombuffer(digest[:8], "<u4"),
            "sampling": Sampling(*sampling),  # type: ignore[arg-type]
            "wants_logprobs": np.bool_(settings.logprobs),
        }
        return jax.tree.map(lambda value: value[None], cls(**fields))

    @property
    def active(self) -> Bool[Array, "B"]:
        return self.length < self.limit

    @property
    def to_read(self) -> Int[Array, "B"]:
        """The tokens that prefill reads: the prompt, and all of a resumed reply but its newest, which is the root."""
        return jnp.maximum(self.prompt_length, self.length - 1)

    @property
    def newest(self) -> Int[Array, "B"]:
        return jnp.maximum(pick(self.tokens, self.length - 1), 0)

    def append(self, tokens: Int[Array, "B P"], count: Int[Array, "B"]) -> tuple["Sequences", Int[Array, "B"]]:
        """Add up to `count` tokens to each row, as far as its end token or limit. Returns how many."""
        steps = jnp.arange(tokens.shape[1])
        count = jnp.clip(self.limit - self.length, 0, count)
        ends = (tokens[..., None] == self.end_tokens[:, None]).any(axis=-1) & (steps < count[:, None])
        count = jnp.where(ends.any(axis=1), ends.argmax(axis=1) + 1, count)
        slots = jnp.where(steps < count[:, None], self.length[:, None] + steps, self.tokens.shape[1])
        written = jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(self.tokens, slots, tokens)
        length = self.length + count
        return self.replace(tokens=written, length=length, limit=jnp.where(ends.any(axis=1), length, self.limit)), count

    def outputs(self) -> list[list[int]]:
        """Each row's new tokens, on the host."""
        rows = zip(*jax.device_get((self.tokens, self.prompt_length, self.length)), strict=True)
        return [tokens[start:end].tolist() for tokens, start, end in rows]


class Emitted(Record):
    """The tokens that one pass added to each row."""

    tokens: Int[Array, "B P"]
    count: Int[Array, "B"]
    logprobs: Float[Array, "B P"]  # The model's own. Both kinds are 0 in rows that did not ask for them.
    sampled_logprobs: Float[Array, "B P"]  # Under the request's settings, which a lossy verifier does not follow.


def fitted(ids: list[int], settings: Settings, max_length: int) -> list[int]:
    """With `truncate`, the prompt's two ends, which hold the system prompt and the question. The output gets the room
    that it asks for, up to half.
    """
    room = max_length - min(settings.max_new_tokens, max_length // 2)
    return ids[: room // 2] + ids[room // 2 - room :] if settings.truncate and len(ids) > room else ids


def check_prompt(prompt: Sequence[int], settings: Settings, vocab_size: int, max_length: int, name: str) -> None:
    require(len(prompt) > 0, f"{name} is empty.")
    require(
        len(prompt) < max_length,
        f"{name} has {len(prompt)} tokens, which leaves no room for output within the limit of {max_length}. "
        "Shorten it, set truncate, or raise max_length if the model allows.",
    )
    for what, ids in ((name, prompt), ("end_tokens", settings.end_tokens or (0,))):
        require(min(ids) >= 0 and max(ids) < vocab_size, f"{what} has a token id outside 0 to {vocab_size - 1}.")


def length_limit(max_positions: int, max_length: int | None, needed: int) -> int:
    """The longest sequence to allocate for: `max_length` if given, else what is needed."""
    if max_length is None:
        # A power of two, so that similar runs share their compiled programs.
        return min(max_positions, max(256, 1 << (needed - 1).bit_length()))
    require(
        2 <= max_length <= max_positions,
        f"max_length must be from 2 to the model's limit of {max_positions}, not {max_length}.",
    )
    return max_length
