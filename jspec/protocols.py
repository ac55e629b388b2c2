"""What the decoding loop asks of a target, a drafter and a verifier."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.cache import StateSpec
from jspec.pytrees import Record
from jspec.sampling import Sampling
from jspec.tree import Tree, TreeShape

# Tap i is the residual stream entering layer i, and tap L the last layer's output.
Taps = tuple[int, ...]
FINAL_TAP = -1  # The last hidden state, after the final norm.

# (layer index, queries [B T Hq D], keys [B T Hkv D], values) -> [B T Hq D]. A model is handed this
# function, which is how one definition serves decoding, with a cache, and training, without one.
Attend = Callable[[int, Array, Array, Array], Array]

TargetProbs = Callable[[Int[Array, ""]], Float[Array, "V"]]


class Commit(Record):
    """Tokens that have become final: an accepted path, or a chunk of the prompt."""

    tokens: Int[Array, "B T"]
    features: Float[Array, "B T F"]  # The target's taps at those tokens, side by side.
    next_token: Int[Array, "B"]  # The token after them, which the target has not run yet.
    count: Int[Array, "B"]  # How many of the T are real. A row with 0 must stay as it is.

    def following(self) -> Int[Array, "B T"]:
        """The token that follows each of `tokens`."""
        last = jnp.arange(self.tokens.shape[1]) >= self.count[:, None] - 1
        return jnp.where(last, self.next_token[:, None], jnp.roll(self.tokens, -1, axis=1))


class Cache(Protocol):
    @property
    def length(self) -> Int[Array, "B"]: ...

    def gather(self, path: Int[Array, "B P"]) -> Self: ...

    def advance(self, count: Int[Array, "B"]) -> Self: ...


class Target(Protocol):
    """The model whose output is wanted."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def end_tokens(self) -> tuple[int, ...]: ...

    def init_cache(self, spec: StateSpec) -> Cache: ...

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        mask: Bool[Array, "B T T"],
        cache: Any,
        taps: Taps,
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T F"], Any]:
        """Hidden states, tapped features, and the cache with these tokens in its scratch slots."""

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]: ...


class Drafter(Protocol):
    """Proposes trees for a whole batch. Subclassing is optional, and supplies the defaults.

    State is a pytree of batch-first arrays. It holds no weights and does not depend on the tree's
    shape, so the engine can reset rows, move them, and change trees between rounds.
    """

    taps: Taps = ()

    def init(self, spec: StateSpec) -> Any: ...

    def observe(self, state: Any, commit: Commit) -> Any: ...

    def propose(self, key: UInt32[Array, "B 2"], state: Any, shape: TreeShape, sampling: Sampling) -> tuple[Tree, Any]:
        """A tree of `shape.nodes` nodes. The state may come back with new scratch, but no new facts."""


class Verifier(Protocol):
    """Judges one sequence's tree. Subclassing is optional, and supplies the defaults."""

    lossless: bool = True  # The output follows the target's distribution.
    same_text: bool = False  # The output is, token for token, that of plain decoding.
    samples_children: bool = False  # Drafters should draw children at random, if they can.
    chains_only: bool = False

    def verify(
        self, key: UInt32[Array, "2"], position: Int[Array, ""], tree: Tree, target_probs: TargetProbs
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """The last accepted node, and the token that follows it. `position` is the root's."""


def taps_of(drafter: Drafter) -> Taps:
    return tuple(getattr(drafter, "taps", ()))


def trait(verifier: Verifier, name: str) -> bool:
    """One of the verifier's flags, or its default."""
    return getattr(verifier, name, getattr(Verifier, name))


def select_taps(features: Any, have: Taps, want: Taps) -> Any:
    """The columns of `features`, which holds the taps `have`, that hold the taps `want`."""
    if have == want:
        return features
    size = features.shape[-1] // len(have)
    by_tap = features.reshape(*features.shape[:-1], len(have), size)
    chosen = by_tap[..., np.array([have.index(tap) for tap in want], int), :]
    return chosen.reshape(*features.shape[:-1], len(want) * size)
