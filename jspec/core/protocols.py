"""What the round asks of a drafter and of a verifier."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Record, pick, static
from jspec.core.context import DraftContext
from jspec.core.growth import Growth
from jspec.core.logits_function import LogitsFunction
from jspec.core.node_probs import NodeProbs
from jspec.core.tree import DEFAULT_DEPTH, Tree, TreeShape

SampleKey = tuple[str, int]  # A sample's id as a string, and its turn.

# Tap i is the residual stream entering layer i, and tap L the last layer's output.
Taps = tuple[int, ...]
FINAL_TAP = -1  # The last hidden state, after the final norm.


class Commit(Record):
    """Tokens that have become final: an accepted path, or a chunk of the prompt. A drafter's `observe` is given one."""

    tokens: Int[Array, "B T"]
    """The tokens that the target has just run. A path begins with the old root."""
    features: Float[Array, "B T F"]
    """The target's hidden states at those tokens, for each of the drafter's `taps`, side by side."""
    next_token: Int[Array, "B"]
    """The token after them, which the target has not run yet. It is the root of the next tree."""
    count: Int[Array, "B"]
    """How many of the T tokens are real. A row with 0 must learn nothing, and its `next_token` is its old root."""
    packed: int | None = static(None)
    """When several prompts are read in one pass, the most real tokens that the rows of a data shard have in all."""

    def following(self) -> Int[Array, "B T"]:
        """[B, T], the token that follows each of `tokens`."""
        last = jnp.arange(self.tokens.shape[1]) >= self.count[:, None] - 1
        return jnp.where(last, self.next_token[:, None], jnp.roll(self.tokens, -1, axis=1))

    def last(self, values: Float[Array, "B T F"], otherwise: Float[Array, "B F"]) -> Float[Array, "B F"]:
        """Each row's entry of `values` [B, T, F] at its last real token, or of `otherwise` [B, F] if it has none."""
        return jnp.where(self.count[:, None] > 0, pick(values, jnp.maximum(self.count - 1, 0)), otherwise)


class Drafter:
    """Proposes a tree of guesses for each row of a batch. Subclass it, and define `init`, `observe` and `propose`.

    Those three run under `jit`. What changes from round to round lives in the state, a pytree of arrays whose first
    axis is the batch. Weights are attributes, and are passed to `jit` as arguments. As a plug-in, its `__init__` may
    take `target`, and a `config` that is annotated with a dataclass.
    """

    taps: Taps = ()
    """The target's layers whose input it wants in `Commit.features`. `FINAL_TAP` is the last hidden state."""
    reads_layers: tuple[int, ...] = ()
    """The target's layers whose cached keys and values it wants in `DraftContext.target_layers`."""
    shared_tokens: int | None = None
    """The size of the store of n-grams that it wants in `DraftContext.shared`, which all requests write to."""
    growth: Growth | None = None
    """The rule that it gives to `grow`. Set this to `Beam()` and pass it on, and users can choose another."""
    max_depth: int | None = None
    """The deepest level that it can draft, if there is one."""
    default_depth: int | None = None
    """The depth of its trees, unless the user gives one. None is `max_depth`, or 4 if there is no such limit."""
    draws_children: bool = True
    """Whether it draws children at random when `shape.sampled` asks for that."""

    def init(self, spec: StateSpec) -> Any:
        """The state of `spec.batch` empty rows. Its shapes and dtypes must stay the same from then on."""
        raise NotImplementedError

    def observe(self, state: Any, commit: Commit) -> Any:
        """The new state, from `state` and a `commit` of tokens that have become final."""
        raise NotImplementedError

    def propose(self, key: Array, state: Any, shape: TreeShape, context: DraftContext) -> tuple[Tree, Any]:
        """Draft a tree for each row.

        Args:
            key: [B, 2], a random key for each row.
            state: What `observe` last returned.
            shape: The tree's bounds, as a `DraftShape`.
            context: Each row's sampling settings, which rows are live, and the target's layers that it reads.

        Returns:
            A tree of `shape.nodes` nodes, and the state. Only a cache's scratch slots may differ in that.
        """
        raise NotImplementedError

    def check(self, target: Any) -> None:
        """Raise a `JspecError` if it cannot draft for `target`. The default checks its `head`, if it has one."""
        for head in _heads_of(self):
            head.check_fits(target)

    def training_prompts(self) -> set[str]:
        """Hashes of the prompts that it learned from, so that `evaluate` can warn. The default is its `head`'s."""
        return {prompt for head in _heads_of(self) for prompt in head.notes.get("training_prompts", "").split()}

    def with_growth(self, growth: Growth) -> Self:
        """A copy whose trees grow by the rule `growth`."""
        require(self.growth, f"The drafter {type(self).__name__} takes no growth rule.")
        changed = copy.copy(self)
        changed.growth = growth
        return changed

    def can_couple(self) -> bool:
        """Whether it ranks its choices with the target's noise when `shape.coupled` asks. `grow` does that."""
        return self.growth is not None

    def trees_nest(self, shape: TreeShape) -> bool:
        """Whether its tree for fewer nodes than `shape` has is the best-scored part of its tree for `shape`. A
        diagnosis can then judge every smaller budget from one tree. The default asks its growth rule.
        """
        return self.growth is not None and self.growth.is_by_score

    def is_chunk_invariant(self) -> bool:
        """Whether its state depends only on the tokens and features that it has observed, and not on how they were
        split into commits. The engine can then reuse more of a shared prefix. The default is False for your own.
        """
        return type(self).observe.__module__.startswith("jspec.")

    def describe(self) -> Mapping[str, Any]:
        """All that can change its results, for a run's identity. The default is every attribute."""
        return dict(vars(self))


class Verifier:
    """Judges one sequence's tree: which guesses are accepted, and which token follows. Subclass it, and define
    `verify`.
    """

    lossless: bool | None = None
    """Whether the output follows the target's distribution. None claims nothing. Set it to True once `audit` passes. A
    subclass that redefines a method does not inherit that claim."""
    same_text: bool = False
    """Whether the output is, token for token, that of plain decoding, which implies `lossless`. Replay needs this. In
    bfloat16, rounding can still part the texts."""
    samples_children: bool = False
    """Whether drafters should draw children at random, and give `Tree.draft_probs`, if they can."""
    chains_only: bool = False
    """Whether it needs a width of 1."""

    def initial_state(self) -> Any:
        """What one sample carries from round to round: a pytree of arrays, or None for nothing. If there is one,
        `verify` is given it as a fifth argument, and returns the next, in the same shapes and dtypes, as a third
        result.
        """
        return None

    def verify(
        self, key: UInt32[Array, "2"], position: Int[Array, ""], tree: Tree, target_probs: NodeProbs
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """Judge one tree, under `jit` and `vmap`.

        Args:
            key: [2], the sample's key, for `draw` and `uniform`.
            position: The root's position in the sequence.
            tree: One row's tree, with no batch axis.
            target_probs: `target_probs(node)` is the target's distribution [V] after that node, under the request's
                settings. It also has the `logits` and `hidden` states.

        Returns:
            The last accepted node, which is 0 if none is, and the token that follows it.
        """
        raise NotImplementedError


_MUST_DEFINE: dict[type, tuple[str, ...]] = {
    Drafter: ("init", "observe", "propose"),
    Verifier: ("verify",),
    Growth: ("priority",),
    LogitsFunction: ("__call__",),
}


def check_method(method: Any, base: type) -> None:
    """Refuse what is not a `base`, such as `Drafter`, or lacks a method that it must have."""
    name = type(method).__name__
    require(isinstance(method, base), f"{name} must subclass jspec.{base.__name__}.")
    for needed in _MUST_DEFINE[base]:
        require(getattr(type(method), needed) is not getattr(base, needed), f"{name} has no method {needed!r}.")


def _heads_of(drafter: Any) -> list[Any]:
    return [drafter.head] if hasattr(getattr(drafter, "head", None), "check_fits") else []


def default_depth_of(drafter: Drafter) -> int:
    return drafter.default_depth or drafter.max_depth or DEFAULT_DEPTH


def claims_lossless(verifier: Verifier) -> bool | None:
    """Its `lossless`, or None if it only inherits that claim and has replaced a method that the claim was about."""
    declared = verifier.lossless
    if declared is not None and not declared:
        return False
    for owner in (verifier, *type(verifier).__mro__):
        own = getattr(owner, "__dict__", {})
        if (declared and own.get("lossless")) or own.get("same_text"):
            return True
        bases = getattr(owner, "__bases__", ())
        if any(callable(getattr(base, name, None)) for base in bases for name in own if not name.startswith("_")):
            break
    return None


def select_taps(features: Any, have: Taps, want: Taps) -> Any:
    """The columns of `features`, which holds the taps `have`, that hold the taps `want`."""
    if have == want:
        return features
    size = features.shape[-1] // len(have)
    by_tap = features.reshape(*features.shape[:-1], len(have), size)
    chosen = by_tap[..., np.array([have.index(tap) for tap in want], int), :]
    return chosen.reshape(*features.shape[:-1], len(want) * size)
