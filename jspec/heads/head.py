"""What all draft heads share. One definition serves training and decoding."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.cache.attention import Attend
from jspec.cache.keys_values import KVCache, blank_keys_values
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.half_width import HalfWidth, copy_of, stored
from jspec.common.pytrees import Notes
from jspec.core.protocols import Drafter, Taps
from jspec.heads.eagle_drafter import EagleDrafter
from jspec.models.layers import Embedding, LayerConfig
from jspec.models.outline import Outline
from jspec.storage.identity import options_of
from pallas_kernels.half_width import widen


class Borrowed(HalfWidth):
    """Weights that belong to the target: not trained, and not stored with the head."""


class Fixed(nnx.Variable):
    """An array that is part of the head but is not trained."""


@dataclasses.dataclass(frozen=True)
class Anchors:
    """The Q places in each training row from which a head must draft.

    An anchor at position i stands for a round whose root is token i + 1: the target has run up to position i, and has
    chosen the next token.
    """

    features: Float[Array, "B Q F"]
    """The target's hidden states at position i, for each of the head's `taps`, side by side."""
    tokens: Int[Array, "steps B Q"]
    """The corpus's tokens from the root on: entry s is token i + 1 + s. Step s may read entries 0 to s."""
    steps: int
    """How many tokens to predict after the root."""
    unroll: Callable[["Head"], Array]
    """A function. `unroll(head)` calls `fuse`, then the head once for each step, and gives its states [steps, B, Q, H].
    """


class Head(nnx.Module):
    """A small network that drafts from the target's hidden states. Subclass it for an architecture of your own.

    The subclass's `__init__` may take any of `config` (annotated with a dataclass, whose fields become options),
    `target`, `vocabulary` and `rngs` (an `nnx.Rngs`). It calls this `__init__`, sets `taps`, and builds its layers;
    every `nnx.Param` in them is trained and stored.

    A head like EAGLE, which reads a token and gives the next state, then defines `fuse` and `__call__`. Any other
    defines `predict` for training, and `drafter` for decoding. Its `predict` may still use `anchors.unroll`.

    Args:
        target: The model that it drafts for. Its embedding becomes `self.embed_tokens`, and its output rows
            `self.lm_head`.
        vocabulary: [C], the target's ids of the tokens that it can draft. None is all of them.
        layer_config: The sizes of its attention layers, as `self.layer_config`. The default is the target's.
    """

    taps: Taps
    """The layers whose input it reads. `FINAL_TAP` is the last hidden state."""
    cache_layers: int = 1
    """How many attention layers `__call__` runs. They are numbered from 0."""
    windows: tuple[int, ...] = ()
    """For each of those layers, how many of the latest tokens it sees. 0, or no entry, is all of them."""
    reach: tuple[int, int] | None = None
    """The `window` and `keep_first` that `within` was given. They limit drafting, and not training. A stored head
    may have a `window` in its notes, and is loaded with that."""
    predicted_tokens: int | None = None
    """How many tokens after the root it predicts in training, if that is fixed. Otherwise the option `unroll` says."""
    default_loss: Any = "cross_entropy"
    """A loss's name, or a function as `train` takes it."""
    default_input_noise: float = 0.0
    """The size of the uniform noise that training adds to the features."""
    drafter_name: Any = "head"
    """What results call its drafter."""
    trains_on: ClassVar[str] = "anchors"
    """How it is trained: on "anchors", through `predict`. The built-in block heads train on "blocks" instead."""
    audit_options: ClassVar[Mapping[str, Any]] = {}
    """The options to build it with for the audit's toy target, which has 3 layers of size 32."""

    def __init__(self, target: Outline, vocabulary: Int[Array, "C"] | None, layer_config: LayerConfig | None = None):
        self.layer_config = layer_config or target.layer_config
        self.target_sizes = (target.hidden_size, target.vocab_size)
        self.target_positions = target.max_positions
        self.vocabulary = None if vocabulary is None else Fixed(jnp.asarray(vocabulary, jnp.int32))
        self.embed_tokens = Embedding(Borrowed(stored(target.embed_tokens.weight)))
        self.lm_head = Embedding(Borrowed(self._stored_rows(target)))
        self.notes = nnx.static(Notes(built_for=target.origin.describe()))

    def __repr__(self) -> str:
        weights = sum(array.size for array in jax.tree.leaves(nnx.state(self, nnx.Param)))
        tokens = self.lm_head.weight.shape[0]
        return f"{type(self).__name__}(taps {getattr(self, 'taps', ())}, {weights:,} weights, drafts {tokens:,} tokens)"

    __str__ = __repr__

    def fuse(self, features: Float[Array, "B T F"]) -> Float[Array, "B T H"]:
        """The first hidden state [B, T, H], from `features` [B, T, F]: the target's taps, side by side."""
        raise NotImplementedError

    def __call__(
        self, tokens: Int[Array, "B T"], hidden: Float[Array, "B T H"], positions: Int[Array, "B T"], attend: Attend
    ) -> Float[Array, "B T H"]:
        """One step of drafting.

        Args:
            tokens: [B, T], the token that follows each state.
            hidden: [B, T, H], from `fuse` or from the step before.
            positions: [B, T], for the layers.
            attend: For the layers.

        Returns:
            [B, T, H]. `logits` turns it into a prediction of the token after `tokens`, and the next step is given it.
        """
        raise NotImplementedError

    def predict(self, anchors: Anchors) -> Float[Array, "steps B Q H"]:
        """What the head predicts in training. The default is EAGLE-3's training-time test (arXiv:2503.01840).

        Args:
            anchors: Where to draft from.

        Returns:
            [steps, B, Q, H]. `logits` of entry s, counted from 0, must predict the token that follows
            `anchors.tokens[s]`.
        """
        return anchors.unroll(self)

    def drafter(self, min_confidence: float | None = None) -> Drafter:
        """The drafter that runs this head. Leave `min_confidence` out of your own if it has no such option."""
        return EagleDrafter(self, min_confidence)

    def empty_cache(self, spec: StateSpec) -> KVCache:
        """For its drafter's `init`: a cache for its attention layers, with the rows that `spec` asks for."""
        cache = KVCache.of_entries(spec, self.cache_layers, self._cache_entry).replace(windows=self.windows)
        return cache.within(*self.reach) if self.reach else cache

    def _cache_entry(self, layer: int, spec: StateSpec) -> Any:
        return blank_keys_values(spec, self.layer_config.kv_heads, self.layer_config.head_size, self.dtype)

    def within(self, window: int, keep_first: int = 0) -> Self:
        """A copy, with the same weights, whose drafter attends to only the latest `window` tokens and the first
        `keep_first`. This helps a head at contexts longer than it was trained on. A `window` of 0 is no limit.
        """
        require(min(window, keep_first) >= 0, "window and keep_first must be at least 0.")
        require(window or not keep_first, "keep_first needs a window.")
        copy = copy_of(self)
        copy.reach = (window, keep_first) if window else None
        return copy

    @property
    def own_window(self) -> int | None:
        """The window that it was stored with, if that is the one that applies."""
        return self.reach[0] if self.reach and self.reach == (self.notes.get("window"), 0) else None

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B C"]:
        """Float32 logits [..., C] over the draft vocabulary, from `hidden` [..., H]."""
        return self.lm_head.logits(hidden)

    def token_ids(self) -> Int[Array, "C"]:
        """[C], the target's id for each column of the logits."""
        return jnp.arange(self.target_sizes[1]) if self.vocabulary is None else self.vocabulary[...]

    def narrow(self, columns: Int[Array, "C"]) -> None:
        """Keep only these `columns` of the logits. Training calls it on a copy, for `sampled_vocab`."""
        self.lm_head = Embedding(Borrowed(stored(self.lm_head.weight)[columns]))

    def take_weights_from(self, target: Outline) -> bool:
        """If the checkpoint of `target` holds weights for this head, take them and return True. Training then
        fine-tunes those.
        """
        return False

    def calibrate(self, features: Float[Array, "T F"]) -> None:
        """A look at real `features` [T, F] before training. It must not change what a trained head computes."""

    def finish(self) -> None:
        """Undo `calibrate` after training, again without changing what the head computes."""

    @property
    def dtype(self) -> Any:
        """The dtype that it computes in."""
        return self.embed_tokens.weight.dtype

    def rows_of(self, target: Outline) -> Float[Array, "C H"]:
        """[C, H], the output rows of `target` for the draft vocabulary."""
        return widen(self._stored_rows(target))

    def _stored_rows(self, target: Outline) -> Array:
        rows = stored(target.output_head.weight)
        return rows if self.vocabulary is None else rows[self.vocabulary[...]]

    def describe(self) -> dict[str, Any]:
        """Its taps, sizes and options, for a run's identity."""
        config = getattr(self, "config", None)
        options = options_of(config) if dataclasses.is_dataclass(type(config)) else None
        described = {"taps": self.taps, "layer": options_of(self.layer_config), "options": options}
        if self.reach is None or self.own_window:  # That one counts only in the runs that are long enough to meet it.
            return described
        return described | dict(zip(("window", "keep_first"), self.reach or (), strict=True))

    def check_fits(self, target: Outline) -> None:
        """Raise a `JspecError` unless `target` has the sizes and the layers that the head was built for."""
        check_sizes(self.target_sizes, target, "The head")
        target.check_taps(self.taps)


def check_sizes(sizes: tuple[int, int], target: Outline, what: str) -> None:
    require(
        sizes == (target.hidden_size, target.vocab_size),
        f"{what} is for a target of hidden size {sizes[0]} and vocabulary {sizes[1]}, but {target.origin.name} "
        f"has {target.hidden_size} and {target.vocab_size}. Use the target it was trained for.",
    )
