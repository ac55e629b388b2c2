"""What all draft heads share. One definition serves training and decoding."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.console import warn
from jspec.errors import require
from jspec.identity import Fields, options_of
from jspec.models.layers import Embedding, LayerConfig
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.protocols import Attend, Taps
from jspec.pytrees import Notes


class Borrowed(nnx.Variable):
    """Weights that belong to the target: not trained, and not stored with the head."""


class Fixed(nnx.Variable):
    """An array that is part of the head but is not trained."""


class Head(nnx.Module):
    """Predicts token i + 2 from the target's features at position i and token i + 1.

    A subclass sets `taps`, builds `cache_layers` attention layers of `layer_config`, and defines
    `fuse` and `__call__`. `vocabulary` lists the target ids it can draft; None is all of them.
    """

    taps: Taps
    cache_layers: int = 1
    windows: tuple[int, ...] = ()  # For each layer, how many of the latest tokens it sees. 0, or no entry, is all.
    default_loss: str = "cross_entropy"
    default_input_noise: float = 0.0

    def __init__(self, target: Model, vocabulary: Int[Array, "C"] | None, layer_config: LayerConfig | None = None):
        self.layer_config = layer_config or target.layer_config
        self.target_sizes = (target.hidden_size, target.vocab_size)
        self.target_positions = target.max_positions
        self.vocabulary = None if vocabulary is None else Fixed(jnp.asarray(vocabulary, jnp.int32))
        self.embed_tokens = Embedding(Borrowed(target.embed_tokens.weight[...]))
        self.lm_head = Embedding(Borrowed(self.rows_of(target)))
        self.notes = nnx.static(Notes())

    def fuse(self, features: Float[Array, "B T F"]) -> Float[Array, "B T H"]:
        """The first hidden state, from the target's features."""
        raise NotImplementedError

    def __call__(
        self, tokens: Int[Array, "B T"], hidden: Float[Array, "B T H"], positions: Int[Array, "B T"], attend: Attend
    ) -> Float[Array, "B T H"]:
        """The next hidden state, which gives logits and is fed back for the level below."""
        raise NotImplementedError

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B C"]:
        return self.lm_head.logits(hidden)

    def calibrate(self, features: Float[Array, "T F"]) -> None:
        """A look at real features before training. It must not change what a trained head computes."""

    def finish(self) -> None:
        """Undo `calibrate` after training, again without changing what the head computes."""

    @property
    def dtype(self) -> Any:
        return self.embed_tokens.weight.dtype

    def token_ids(self) -> Int[Array, "C"]:
        """The target's id for each column of the logits."""
        return jnp.arange(self.target_sizes[1]) if self.vocabulary is None else self.vocabulary[...]

    def rows_of(self, target: Model) -> Float[Array, "C H"]:
        """The rows of the target's output head for the draft vocabulary."""
        rows = target.output_head.weight[...]
        return rows if self.vocabulary is None else rows[self.vocabulary[...]]

    def describe(self) -> Fields:
        """All that a built-in head computes with, apart from its weights."""
        config = getattr(self, "config", None)
        options = options_of(config) if dataclasses.is_dataclass(type(config)) else None
        return Fields({"taps": self.taps, "layer": options_of(self.layer_config), "options": options})

    def check_fits(self, target: Model) -> None:
        check_sizes(self.target_sizes, target, "The head")
        target.check_taps(self.taps)


def check_sizes(sizes: tuple[int, int], target: Model, what: str) -> None:
    require(
        sizes == (target.hidden_size, target.vocab_size),
        f"{what} is for a target of hidden size {sizes[0]} and vocabulary {sizes[1]}, but {target.origin.name} "
        f"has {target.hidden_size} and {target.vocab_size}. Use the target it was trained for.",
    )


def check_provenance(recorded: Mapping[str, Any] | None, target: Model, what: str) -> None:
    """Refuse something made with another tokenizer, and warn of other weights or another template."""
    if recorded is None:
        return
    origin, tokenizer = target.origin, target.origin.tokenizer
    require(
        recorded["tokenizer"] == (tokenizer and tokenizer.digest),
        f"{what} was made with the tokenizer of {recorded['name']}, and {origin.name} has a different one.",
    )
    same_commit = origin.revision is not None and origin.revision == recorded["revision"]  # This saves hashing them.
    if origin.has_layers and not same_commit and recorded["weights"] != weights_digest(target):
        warn(f"{what} was made with other weights ({recorded['name']}), so acceptance may be lower.")
    elif recorded["chat_template"] != (tokenizer and tokenizer.template):
        warn(f"{what} was made with another chat template, so acceptance may be lower.")
