"""Drafting with no model: find where the text's ending has occurred before, and propose what followed."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Notes, Record, pick
from jspec.core.context import DraftContext
from jspec.core.control_flow import ControlFlow
from jspec.core.growth import Growth
from jspec.core.ngram_store import BUCKET, endings_at
from jspec.core.protocols import Commit, Drafter
from jspec.core.sequences import NO_TOKEN
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth import Beam
from jspec.drafters.growth.choices import Choices, Frontier
from jspec.drafters.growth.levels import grow
from jspec.drafters.ngram_index import CorpusIndex, match_lengths, read_after
from jspec.drafters.ngram_votes import choices_by_vote, choices_with_store
from jspec.models.target import Target
from jspec.storage.identity import options_of, without

NGRAM_DEPTH = 10  # A level runs no network, and a long match is worth following far.
MOST_SHARED = 1 << 24  # Tokens, at 32 bytes each.
_EMPTY_VOTE = 0.1  # A match of no tokens says only that a token is common in this text.
_CORPUS_VOTE = 0.25  # Another text's habits say less than this text's own.


@dataclass(frozen=True)
class NgramConfig:
    """The options of `NgramDrafter`."""

    min_match: int = 0
    """The shortest ending that counts as a match. With 0, spare nodes go to tokens that were common lately."""
    max_match: int = 12
    """Longer matches count as this long."""
    breadth: int = 64
    """How many matches, longest first, are merged into the tree. A corpus adds as many again."""
    corpus: str | None = None
    """A folder from `jspec corpus` to search as well."""
    shared_tokens: int | None = None
    """Also draft from the replies to other requests, of which about this many of the latest tokens are kept, at 32
    bytes each. 262144 suits most uses. The rounds then depend on the order of the requests."""

    def __post_init__(self) -> None:
        require(1 <= self.max_match <= 64, f"max_match must be from 1 to 64, not {self.max_match}.")
        require(0 <= self.min_match <= self.max_match, f"min_match must be from 0 to max_match, not {self.min_match}.")
        require(1 <= self.breadth <= 128, f"breadth must be from 1 to 128, not {self.breadth}.")
        require(
            self.shared_tokens is None or BUCKET <= self.shared_tokens <= MOST_SHARED,
            f"shared_tokens must be from {BUCKET} to {MOST_SHARED:,}, not {self.shared_tokens}.",
        )


class History(Record):
    tokens: Int[Array, "B S"]  # Everything so far, the root included.
    root: Int[Array, "B"]  # The root's position.


class NgramDrafter(Drafter):
    """Drafts with no network: it finds where the text's ending has occurred before, and proposes what followed.

    This is prompt lookup (Saxena, 2023) with many matches merged into a tree, as in REST (He et al., 2024,
    arXiv:2311.08252).

    Args:
        config: Its options.
        target: If given, a corpus is checked against its tokenizer.
        corpus: A `Corpus` to search, beside each row's own.
    """

    growth: Growth | None = Beam()
    default_depth = NGRAM_DEPTH
    draws_children = False

    def __init__(self, config: NgramConfig | None = None, target: Target | None = None, corpus: Any = None):
        self.config = config = config or NgramConfig()
        if config.corpus:
            from jspec.data.corpus import Corpus  # It imports pyarrow, which `jspec generate` should not wait for.

            corpus = Corpus.load(config.corpus)
        if corpus is not None and target is not None:
            target.check_provenance(corpus.target, "The n-gram corpus")
        self.index = None if corpus is None else CorpusIndex.of(corpus, config.max_match)
        self.notes = Notes(prompts=corpus.prompt_digests() if corpus else set())

    @property
    def shared_tokens(self) -> int | None:  # type: ignore[override]
        """As in its config."""
        return self.config.shared_tokens

    def describe(self) -> dict[str, Any]:
        return without(options_of(self.config), "corpus")  # Its tokens count, as weights, and not its path.

    def training_prompts(self) -> set[str]:
        return self.notes["prompts"]

    def init(self, spec: StateSpec) -> History:
        return History(jnp.full((spec.batch, spec.slots), NO_TOKEN, jnp.int32), jnp.zeros(spec.batch, jnp.int32))

    def observe(self, state: History, commit: Commit) -> History:
        @jax.vmap
        def extend(history: History, commit: Commit) -> History:
            steps, root = jnp.arange(len(commit.tokens)), history.root + commit.count
            slots = jnp.where(steps < commit.count, history.root + steps, len(history.tokens))
            return History(
                history.tokens.at[slots].set(commit.tokens, mode="drop").at[root].set(commit.next_token), root
            )

        return extend(state, commit)

    def propose(self, key: Array, state: History, shape: TreeShape, context: DraftContext) -> tuple[Tree, History]:
        context, config = DraftContext.of(context), self.config
        form, store = context.control_flow, context.shared if config.shared_tokens else None
        lengths, trust, following = jax.vmap(lambda history: self._matches(history, shape.levels, form))(state)

        def choices(agreeing: Array, endings: Any, depth: Array) -> Choices:
            """Each match that agrees with a node's path votes for its own next token."""
            tokens = following[:, None, :, depth]
            weights = trust * jnp.maximum((lengths + depth) ** 2, _EMPTY_VOTE)
            votes = jnp.where(agreeing & (tokens != NO_TOKEN), weights[:, None], 0)
            if store is None:
                return choices_by_vote(tokens, votes)
            matches, noise = (config.min_match, config.max_match), context.noise if shape.coupled else None
            return choices_with_store(tokens, votes, store, endings, matches, noise, depth + 1)

        def expand(carry: tuple[Array, Any], frontier: Frontier) -> tuple[Choices, tuple[Array, Any]]:
            agreeing, endings = jax.tree.map(lambda array: pick(array, frontier.parents), carry)
            agreeing &= following[:, None, :, frontier.depth - 1] == frontier.tokens[..., None]
            if store is not None:
                endings = jnp.concatenate([frontier.tokens[..., None], endings[..., :-1]], axis=-1)
            return choices(agreeing, endings, frontier.depth), (agreeing, endings)

        of_root = (lengths >= config.min_match)[:, None], store and endings_at(state.tokens, state.root[:, None])
        root, first = pick(state.tokens, state.root), choices(*of_root, jnp.int32(0))
        carry = jax.tree.map(lambda array: jnp.repeat(array, shape.width, axis=1), of_root)
        tree, _ = grow(key, replace(shape, sampled=False), context, root, first, expand, carry, growth=self.growth)
        return tree, state

    def _matches(self, history: History, depth: int, form: ControlFlow) -> tuple[Array, Array, Array]:
        """One row's best matches: their lengths [C], their weights [C], and the tokens [C, P] that followed each."""
        tokens, root, config = history.tokens, history.root, self.config
        back = root - jnp.arange(config.max_match)
        ending = jnp.where(back >= 0, tokens[back], NO_TOKEN)
        places = jnp.arange(len(tokens))
        lengths = jnp.where(places < root, match_lengths(tokens, places, ending), -1)
        # The latest wins among equals.
        ends = lax.top_k(lengths + places / len(tokens), config.breadth)[1]
        # A continuation that reaches the root goes round again, as text that repeats would.
        ahead = ends[:, None] + 1 + jnp.arange(depth) % jnp.maximum(root - ends, 1)[:, None]
        found = lengths[ends], jnp.ones(config.breadth), tokens[ahead]
        if self.index is None:
            return found
        ends, lengths = self.index.best_matches(ending, config.breadth, unroll=form == "unrolled")
        more = lengths, jnp.where(lengths > 0, _CORPUS_VOTE, 0), read_after(self.index.tokens, ends, depth)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), found, more)
