"""One row of a prompt file or of training data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jspec.common.errors import require
from jspec.core.protocols import SampleKey
from jspec.core.settings import whole_number
from jspec.models.tokenizer import Message, assistant, user
from jspec.storage.migrations.corpora import prompt_as_hashed

MAX_SAMPLES = 4096
SPEED_BENCH = "speed-bench"


@dataclass(frozen=True)
class Prompt:
    """The user's turns of one conversation, or the token ids of one prompt."""

    id: int | str
    """Unique within a set. With the seed, it fixes the random numbers."""
    turns: tuple[str, ...] = ()
    """The user's messages."""
    category: str | None = None
    """For breakdowns and subsets."""
    prompt_ids: tuple[int, ...] | None = None
    """Token ids, in place of text."""
    system: str | None = None
    """A system message."""
    replies: tuple[str, ...] = ()
    """Replies that came with the file. Only a corpus can use them."""
    template_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Variables for the chat template, such as `tools` and `enable_thinking`."""
    transcript: tuple[Message, ...] = field(default=(), compare=False, repr=False)
    """The whole conversation, where `turns` and `replies` do not say it all: reasoning, tool calls and their results.
    """
    is_document: bool = False
    """Whether its one turn is running text, which a corpus takes as it is."""
    labelled: tuple[tuple[int, ...], tuple[bool, ...]] | None = field(default=None, repr=False)
    """The `input_ids` and `loss_mask` of a row that was tokenised elsewhere."""
    answer: str | None = field(default=None, compare=False)
    """The right answer to the last turn, for a scorer."""
    sample_index: int = 0
    """Which of the prompt's samples is asked for. Each has its own random numbers."""
    benchmark: str | None = None
    """Its set, if that has its own way to take subsets and averages: "speed-bench"."""

    @property
    def uses_tools(self) -> bool:
        """Whether tools are called. Their results fit only the file's own calls, so its history is always used."""
        return any("tool_calls" in message or message["role"] == "tool" for message in self.transcript)

    @property
    def turn_count(self) -> int:
        """How many replies it asks for."""
        return len(self._reply_places()) if self.uses_tools else len(self.turns) or 1

    @property
    def answers(self) -> list[Message]:
        """The assistant's messages that came with the file."""
        if self.transcript:
            return [message for message in self.transcript if message["role"] == "assistant"]
        return [assistant(reply) for reply in self.replies[: self.turn_count]]

    def identity(self, with_answers: bool = False) -> dict[str, Any]:
        """The fields that decide the output. With `with_answers`, the replies in its transcript count too."""
        transcript = self.transcript if with_answers or self.uses_tools else ()
        # The right answer changes no text. A run that scores hashes it apart.
        return prompt_as_hashed(vars(self) | {"transcript": transcript, "answer": None})

    def messages(self, replies: Sequence[str | Message]) -> list[Message]:
        """The conversation with these `replies`, up to the user's next turn if there is one."""
        if self.uses_tools:
            return list(self.transcript[: [*self._reply_places(), None][len(replies)]])
        messages: list[Message] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for index, turn in enumerate(self.turns[: len(replies) + 1]):
            messages.append(user(turn))
            messages += [assistant(reply) if isinstance(reply, str) else reply for reply in replies[index : index + 1]]
        return messages

    def _reply_places(self) -> list[int]:
        """Where in the transcript the assistant speaks, or is due to."""
        places = [place for place, message in enumerate(self.transcript) if message["role"] == "assistant"]
        return places if self.transcript[-1]["role"] == "assistant" else [*places, len(self.transcript)]


def sample_count(samples: int | None) -> int:
    """The option `samples`, checked. None is 1."""
    count = 1 if samples is None else whole_number("samples", samples)
    require(1 <= count <= MAX_SAMPLES, f"samples must be from 1 to {MAX_SAMPLES:,}, not {count}.")
    return count


def for_each_sample(prompts: Sequence[Prompt], samples: int | None) -> list[Prompt]:
    """Each prompt once for each of its samples. They are neighbours, so that they share a cached prefix."""
    indices = range(sample_count(samples))
    return [replace(prompt, sample_index=prompt.sample_index + index) for prompt in prompts for index in indices]


def sample_id(id: int | str, sample_index: int) -> int | str:
    """What a sample's random numbers come from. The first takes its prompt's `id`, however many samples follow."""
    return f"{id}\N{INFORMATION SEPARATOR ONE}{sample_index}" if sample_index else id


def sample_key(whose: Any, turn: int) -> SampleKey:
    """For a `turn` of a prompt, a request or a sample."""
    return str(sample_id(whose.id, whose.sample_index)), turn
