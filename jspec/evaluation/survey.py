"""Walk a drafter along finished samples, and note at each stop what it makes of the text that really followed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jspec import decode
from jspec.cache.spec import lay_out
from jspec.common.pytrees import Record, pick, take_rows
from jspec.core.protocols import Commit, select_taps
from jspec.core.sequences import NO_TOKEN, Sequences
from jspec.core.settings import Settings
from jspec.core.tree import Tree
from jspec.decode import Decoder, State
from jspec.drafters.growth.following import Followed, chain_to_follow
from jspec.drafters.merged import MergedDrafter
from jspec.engine.config import EngineConfig
from jspec.engine.programs import Flat
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import key_of
from jspec.evaluation.replay import Lookup, ReplayCache, can_replay_layers, replaying


class Stops(Record):
    """One sample's stops along the first axis. What was not asked for, or cannot be known, is None."""

    ranks: Int[Array, "T parts P"] | None  # Each part of a merged drafter has its own.
    path: Int[Array, "T P"] | None = None  # The tree's nodes that hold the true text, and then 0.
    scores: Float[Array, "T N"] | None = None  # Minus infinity at unused nodes.
    unlimited: Int[Array, "T"] | None = None  # How many true tokens the tree would hold if no candidate were dropped.


def parts_of(drafter: Any, state: Any = None) -> list[tuple[Any, Any]]:
    """The drafters that were merged into this one, each with its state."""
    if not isinstance(drafter, MergedDrafter):
        return [(drafter, state)]
    return [one for part, own in zip(drafter.parts, state or (None, None), strict=True) for one in parts_of(part, own)]


def can_follow(drafter: Any) -> bool:
    """Whether each of its parts drafts with `grow`, and from nothing but its own sample."""
    return all(part.growth and not part.shared_tokens for part, _ in parts_of(drafter))


def survey(
    decoder: Decoder, samples: Sequence[Sample], lookup: Lookup, settings: Settings, config: EngineConfig,
    everywhere: bool,
) -> Iterator[tuple[Sample, Stops]]:  # fmt: skip
    """Stop at the root of each round. With `everywhere`, stop at every position, and also draft the trees."""
    if not (everywhere or can_follow(decoder.drafter)) or not can_replay_layers(decoder):
        yield from ((sample, Stops(None)) for sample in samples)
        return
    decoder = replaying(decoder, lookup)
    flat, size, length = Flat.of(decoder), config.batch_size or 1, config.max_length or 0
    blank = jax.eval_shape(lambda: decoder.target.init_cache(decoder.spec(size, length))).replace(keys_values=None)
    in_order = sorted(samples, key=lambda sample: (len(sample.prompt_ids) // config.chunk, len(sample.token_ids)))
    for start in range(0, len(in_order), size):
        batch = in_order[start : start + size]
        text: Any = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), blank)
        text.tokens[:] = NO_TOKEN
        hops = np.zeros((min(settings.max_new_tokens, length), size), np.int32)
        for row, sample in enumerate(batch):
            tokens, features = lookup(key_of(sample))
            text.tokens[row, : len(tokens)] = tokens
            if features.size:
                text.features[row, : len(features)] = features
            own = [1] * sum(sample.rounds) if everywhere else sample.rounds
            hops[: len(own), row] = own
        rows = [Sequences.of(one.prompt_ids, settings, length, *key_of(one)) for one in batch]
        rows += [Sequences.of([], settings, length, 0, 0)] * (size - len(batch))
        sequences = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows)
        found = jax.device_get(_walk(flat, sequences, text, hops, min(config.chunk, length), everywhere))
        for row, sample in enumerate(batch):
            yield sample, take_rows(found, (slice(np.count_nonzero(hops[:, row])), row))


@partial(jax.jit, static_argnames=("chunk", "everywhere"))
def _walk(flat: Flat, sequences: Sequences, text: ReplayCache, hops: Array, chunk: int, everywhere: bool) -> Stops:
    decoder = flat.decoder
    target: Any = decoder.target
    spec = decoder.spec(*sequences.tokens.shape)

    def read(state: State, count: Array, most: int) -> State:
        start = state.cache.length
        places = start[:, None] + jnp.arange(most)
        tokens, root = (jnp.maximum(pick(text.tokens, at), 0) for at in (places, start + count))
        commit = Commit(tokens, select_taps(pick(text.features, places), target.taps, decoder.taps), root, count)
        cache = target.with_next(state.cache, most).advance(count)
        return State(sequences, cache, decode.observe(decoder, state.drafter, commit))

    def unread(state: State) -> Array:
        return sequences.prompt_length - state.cache.length

    def stop_and_go_on(carry: tuple[Array, State, Stops]) -> tuple[Array, State, Stops]:
        index, state, log = carry
        log = jax.tree.map(lambda all, new: all.at[index].set(new), log, _look(decoder, state, everywhere))
        return index + 1, read(state, hops[index], 1 if everywhere else decoder.shape.levels + 1), log

    state = State(sequences, target.with_room(text, spec), lay_out(decoder.drafter.init(spec), decoder.mesh))
    state = lax.while_loop(
        lambda state: unread(state).any(), lambda state: read(state, jnp.minimum(unread(state), chunk), chunk), state
    )
    entry = jax.eval_shape(lambda: _look(decoder, state, everywhere))
    log = jax.tree.map(lambda array: jnp.zeros((len(hops), *array.shape), array.dtype), entry)
    stops = hops.any(axis=1).sum()
    return lax.while_loop(lambda carry: carry[0] < stops, stop_and_go_on, (jnp.int32(0), state, log))[2]


def _look(decoder: Decoder, state: State, with_trees: bool) -> Stops:
    shape = decoder.shape
    truth = pick(state.cache.tokens, state.cache.length[:, None] + 1 + jnp.arange(shape.levels))
    ranks = _ranks(decoder, state, truth) if can_follow(decoder.drafter) else None
    if not with_trees:
        return Stops(ranks)
    # A rule with a frontier would expand every node if it had no budget, so its ceiling follows from the ranks.
    whole, unlimited = None, None
    if ranks is not None and shape.frontier is None:
        roomy = replace(shape, depth=shape.levels, nodes=1 + shape.width + (shape.levels - 1) * shape.width**2)
        whole = decode.unchecked_proposal(decoder.replace(shape=roomy), state)[0]
        unlimited = (_true_path(whole, truth) > 0).sum(axis=1)
    nests = decoder.drafter.trees_nest(shape)
    tree = whole if whole is not None and nests else decode.unchecked_proposal(decoder, state)[0]
    scores = jnp.where(tree.valid, tree.scores, -jnp.inf)
    in_budget = jnp.argsort(jnp.argsort(-scores, axis=1, stable=True), axis=1) < shape.nodes
    return Stops(ranks, _true_path(tree, truth), jnp.where(in_budget, scores, -jnp.inf), unlimited)


def _ranks(decoder: Decoder, state: State, truth: Array) -> Array | None:
    found = []
    for part, own in parts_of(decoder.drafter, state.drafter):
        led = decoder.replace(drafter=part, shape=chain_to_follow(decoder.shape))
        chain = decode.unchecked_proposal(led, state.replace(drafter=own), truth)[0]
        if not isinstance(chain, Followed) or chain.ranks is None:
            return None
        found.append(chain.ranks)
    return jnp.stack(found, axis=1)


def _true_path(tree: Tree, truth: Int[Array, "B P"]) -> Int[Array, "B P"]:
    def descend(node: Array, token: Array) -> tuple[Array, Array]:
        child = (tree.children(node) & (tree.tokens == token[:, None])).argmax(axis=1)
        return jnp.where(child > 0, child, tree.size), child

    return lax.scan(descend, jnp.zeros(len(truth), jnp.int32), truth.T)[1].T
