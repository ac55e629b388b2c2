"""Prefill and the speculative round, as pure functions of a decoder and a state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jspec.cache.attention import causal_mask
from jspec.cache.keys_values import LayerView, experts_used
from jspec.cache.paging import split_pools
from jspec.cache.spec import StateSpec, lay_out
from jspec.common.errors import require
from jspec.common.half_width import RecordOfWeights
from jspec.common.pytrees import Notes, Record, pick, static
from jspec.common.sharding import DATA, per_data_shard, per_shard
from jspec.core.context import DraftContext
from jspec.core.control_flow import GPU_OPTIONS, ControlFlow
from jspec.core.coupling import Noise
from jspec.core.logits_function import LogitsFunction
from jspec.core.ngram_store import NgramStore
from jspec.core.node_budget import share_nodes
from jspec.core.node_probs import NodeProbs
from jspec.core.packing import Packing, fitting
from jspec.core.protocols import Commit, Drafter, Taps, Verifier
from jspec.core.sampling import draft_key, draw, only_if
from jspec.core.sequences import Emitted, Sequences
from jspec.core.tree import USUAL_SCRATCH, Tree, TreeShape
from jspec.models.target import Target
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import on_cpu
from pallas_kernels.tree_attention.blocks import Tuning

LONGEST_CHUNK = 512  # Of a prompt, in a model whose cache is only as long as its window and one pass.


class Decoder(RecordOfWeights):
    """A method of decoding with its weights, from `build_decoder`. Pass it to `jit` as an argument; do not close
    over it.
    """

    target: Target
    """The model whose output is wanted."""
    drafter: Drafter
    """What guesses."""
    verifier: Verifier
    """What judges the guesses."""
    shape: TreeShape = static()
    """The bounds of the tree."""
    kernel: Kernel = static()
    """The back end of attention."""
    notes: Notes = static()
    """How it was built, for the manifest."""
    mesh: Mesh | None = static(None)
    """The devices that it runs on, if there are several."""
    control_flow: ControlFlow = static("loops")
    """The form of the round's loops."""
    tuning: Tuning = static(())
    """Block sizes from `jspec tune`."""
    logits_function: LogitsFunction | None = None
    """What changes the target's logits before a token is drawn."""
    node_budget: int | None = static(None)
    """The nodes that all rows of a batch share in a round."""

    def __repr__(self) -> str:
        shape, names = self.shape, (type(one).__name__ for one in (self.drafter, self.verifier))
        tree = f"depth {shape.depth}, width {shape.width}, {shape.nodes} nodes"
        return f"Decoder({self.target.origin.name}, {', '.join(names)}, {tree}, kernel {self.kernel})"

    @property
    def taps(self) -> Taps:
        """The drafter's taps."""
        return tuple(self.drafter.taps)

    @property
    def shard_budget(self) -> int | None:
        """The part of `node_budget` that the rows of one data shard share."""
        return self.node_budget and self.node_budget // (self.mesh.shape[DATA] if self.mesh else 1)

    @property
    def rows_interact(self) -> bool:
        """Whether a sample's rounds depend on which others run with it. Its text never does."""
        return bool(self.node_budget or self.drafter.shared_tokens)

    def spec(self, batch: int, max_length: int) -> StateSpec:
        """What to allocate for `batch` rows of up to `max_length` tokens."""
        scratch = self.shape.scratch
        longest_pass = max(scratch, LONGEST_CHUNK) + 1  # A draft model runs a chunk and the token after it.
        return StateSpec(batch, max_length + scratch, self.kernel, self.mesh, self.tuning, longest_pass)


class State(Record):
    """All that changes while decoding. The first axis of every array is the batch, except in `shared`."""

    sequences: Sequences
    """Each row's tokens and settings. `outputs()` lists the new tokens, and `active` [B] says which rows still run."""
    cache: Any
    """The target's cache."""
    drafter: Any
    """The drafter's state."""
    verifier: Any = None
    """The verifier's state, if it has one."""
    shared: NgramStore | None = None
    """The n-grams that all rows have written, if the drafter has `shared_tokens`."""


class Outputs(Record):
    """What the target computed at each node."""

    logits: Float[Array, "B N V"]
    hidden: Float[Array, "B N H"]


class Round(Record):
    """What one round did."""

    tree: Tree
    """The tree that was verified."""
    path: Int[Array, "B P"]
    """The accepted nodes from the root down. The first `emitted.count` are real."""
    emitted: Emitted
    """The `tokens` [B, P] that were added, their `count` [B], and their `logprobs` and `sampled_logprobs` [B, P]."""
    experts: Float[Array, "B"] | None = None
    """[B], the distinct experts that each row's tree used in a layer, on average. None if the target has none."""


def step(decoder: Decoder, state: State) -> tuple[State, Round]:
    """One round: draft a tree, run the target on it, accept a path, and keep that path. It is a pure function, fit
    for `jit`.

    This is speculative decoding (Leviathan et al., 2023, arXiv:2211.17192) over a tree (Miao et al., 2024,
    arXiv:2305.09781).

    Args:
        decoder: The method and its weights.
        state: From `prefill`, or from the round before.

    Returns:
        The next state, and what the round did. A row that has finished emits nothing.
    """
    on_devices = _by_rows(_step, decoder, state, (None, 0), (0, 0))
    state, round = on_devices(decoder, state)
    return lay_out(state, decoder.mesh), round


def _step(decoder: Decoder, state: State) -> tuple[State, Round]:
    _check_room(decoder, state)
    tree, drafter_state = propose(decoder, state)
    outputs, features, cache = run_target(decoder, state.cache, tree)
    path, sequences, emitted, verifier_state = accept(decoder, state.sequences, tree, outputs, state.verifier)
    cache, commit = gather(cache, tree, features, path, emitted.count, sequences.newest)
    drafter_state = observe(decoder, drafter_state, commit)
    shared = state.shared and state.shared.with_latest(sequences.tokens, sequences.length, emitted.count, path.shape[1])
    state = State(sequences, cache, drafter_state, verifier_state, shared)
    return state, Round(tree.replace(draft_probs=None), path, emitted, experts_used(cache))


def _by_rows(function: Any, decoder: Decoder, state: State, *axes: Any) -> Any:
    """`function` on each device's rows, unless they all write to one store."""
    return per_data_shard(function, None if state.shared else decoder.mesh, len(state.sequences.length), *axes)


def _check_room(decoder: Decoder, state: State) -> None:
    if decoder.shape.scratch > USUAL_SCRATCH:
        needed = jax.eval_shape(allocate, decoder, state.sequences)
        have, need = (jax.tree.leaves(split_pools(one)[0]) for one in (state, needed))  # An engine's pools are smaller.
        require(
            all(ours.size >= least.size for ours, least in zip(have, need, strict=True)),
            "This state was started for a smaller tree, and has no room for this one. Start it with this decoder.",
        )


@jax.named_scope("draft")
def propose(decoder: Decoder, state: State) -> tuple[Tree, Any]:
    tree, drafter_state = unchecked_proposal(decoder, state)
    tree = tree.repaired(state.sequences.newest, decoder.target.vocab_size, decoder.shape.levels)
    if decoder.shard_budget:
        tree = share_nodes(tree, state.sequences, decoder.shard_budget, decoder.mesh)
    return tree, drafter_state


def unchecked_proposal(decoder: Decoder, state: State, truth: Array | None = None) -> tuple[Tree, Any]:
    sequences, cache, shape, form = state.sequences, state.cache, decoder.shape, decoder.control_flow
    noise = Noise(sequences.key, cache.length, sequences.sampling, decoder.target.vocab_size, form)
    context = DraftContext.of(sequences.sampling).replace(
        live=sequences.active,
        target_layers=_layers_read(decoder, cache),
        noise=noise if shape.coupled else None,
        truth=truth,
        control_flow=form,
        shared=state.shared,
    )
    keys = jax.vmap(draft_key)(sequences.key, cache.length)
    return decoder.drafter.propose(keys, state.drafter, shape.for_drafters(), context)


def _layers_read(decoder: Decoder, cache: Any) -> tuple[LayerView, ...]:
    layers = decoder.drafter.reads_layers
    require(not layers or hasattr(cache, "view"), "The drafter has reads_layers, but this target has no KVCache.")
    return tuple(cache.view(layer) for layer in layers)


@jax.named_scope("verify")
def run_target(decoder: Decoder, cache: Any, tree: Tree) -> tuple[Outputs, Float[Array, "B N F"], Any]:
    target, positions = decoder.target, cache.length[:, None] + tree.depths()
    packing = Packing.of(tree.valid, decoder.shard_budget, decoder.mesh)
    hidden, features, cache = target.run_packed(packing, tree.tokens, positions, tree.ancestors(), cache, decoder.taps)
    return Outputs(packing.unpack(target.logits(packing.pack(hidden))), hidden), features, cache


@jax.named_scope("accept")
def accept(
    decoder: Decoder, sequences: Sequences, tree: Tree, outputs: Outputs, verifier_state: Any
) -> tuple[Int[Array, "B P"], Sequences, Emitted, Any]:
    """Judge each row's tree, and emit the accepted tokens and the target's own."""
    # Each device judges its rows by itself. A conditional with a collective in it would make the host wait.
    on_devices = per_shard(partial(_accept, decoder), decoder.mesh, (None,) * 4, (None,) * 4)
    return on_devices(sequences, tree, outputs, verifier_state)


def _accept(
    decoder: Decoder, sequences: Sequences, tree: Tree, outputs: Outputs, verifier_state: Any
) -> tuple[Array, Sequences, Emitted, Any]:
    @jax.vmap
    def judge(probs: NodeProbs, state: Any) -> Any:
        verify: Any = partial(decoder.verifier.verify, probs.row.key, probs.row.length - 1, probs.tree, probs)
        return (*verify(), None) if state is None else verify(state)

    probs = NodeProbs(sequences, tree, outputs.logits, decoder.shape.width, outputs.hidden, decoder.control_flow)
    probs = probs.changed_by(decoder.logits_function)
    node, token, verifier_state = judge(probs, verifier_state)
    path = tree.path_to(node, decoder.shape.levels + 1)
    accepted = pick(tree.depths(), node)
    below_root = jnp.roll(pick(tree.tokens, path), -1, axis=1)
    tokens = jnp.where(jnp.arange(path.shape[1]) < accepted[:, None], below_root, token[:, None])
    return path, *_emit(probs, path, tokens, accepted + 1), verifier_state


@jax.named_scope("gather")
def gather(cache: Any, tree: Tree, features: Array, path: Array, count: Array, newest: Array) -> tuple[Any, Commit]:
    """Keep the accepted path: in the target's cache, and as a commit for the drafter."""
    return cache.gather(path).advance(count), Commit(pick(tree.tokens, path), pick(features, path), newest, count)


@jax.named_scope("draft")
def observe(decoder: Decoder, drafter_state: Any, commit: Commit) -> Any:
    return decoder.drafter.observe(drafter_state, commit)


def _emit(probs: NodeProbs, path: Array, tokens: Array, count: Array) -> tuple[Sequences, Emitted]:
    """Add to each row the first `count` of `tokens`, each of which follows its node of `path`."""

    @jax.vmap
    def score(probs: NodeProbs, path: Array, tokens: Array) -> Array:
        def logprobs(_: Array) -> Array:
            return jax.vmap(probs.score)(path, tokens)

        return only_if("logprobs", probs.row.wants_logprobs, logprobs, jnp.zeros((len(tokens), 2)))

    sequences, count = probs.row.append(tokens, count)
    return sequences, Emitted(tokens, count, *jnp.unstack(score(probs, path, tokens), axis=-1))


@jax.named_scope("prefill")
def prefill_chunk(
    decoder: Decoder, state: State, size: int, most: Array | None = None, packed: int | None = None
) -> tuple[State, Emitted]:
    """Read the next `size` tokens of each row, or its `most` [B]. With `packed`, the rows of a data shard read that
    many in all, and the pass costs only those. A row that ends its prompt emits a token, unless it is being resumed.
    """
    sequences, start = state.sequences, state.cache.length
    count = fitting(jnp.clip(sequences.to_read - start, 0, size if most is None else most), packed, decoder.mesh)
    ends = (count > 0) & (start + count == sequences.length)
    positions = start[:, None] + jnp.arange(size)
    tokens = jnp.maximum(pick(sequences.tokens, positions), 0)
    packing, mask = Packing.of_counts(count, size, packed, decoder.mesh), causal_mask(len(start), size)
    hidden, features, cache = decoder.target.run_packed(packing, tokens, positions, mask, state.cache, decoder.taps)

    def no_logits(last: Array) -> Array:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(decoder.target.logits, last))

    logits = lax.cond(ends.any(), decoder.target.logits, no_logits, pick(hidden, count[:, None] - 1))
    probs = NodeProbs(sequences, Tree.chain(sequences.newest[:, None]), logits, control_flow=decoder.control_flow)
    probs = probs.changed_by(decoder.logits_function)
    token = jax.vmap(lambda probs: draw(probs.row.key, probs.row.length, probs(0)))(probs)[:, None]
    sequences, emitted = _emit(probs, jnp.zeros_like(token), token, ends.astype(jnp.int32))
    commit = Commit(tokens, features, jnp.maximum(pick(sequences.tokens, start + count), 0), count, packed)
    drafter_state = observe(decoder, state.drafter, commit)
    state = State(sequences, cache.advance(count), drafter_state, state.verifier, state.shared)
    return lay_out(state, decoder.mesh), emitted


@partial(jax.jit, static_argnames="chunk", donate_argnames="state")
def prefill(decoder: Decoder, state: State, chunk: int = 64) -> State:
    """Run the target on every prompt, and emit each row's first token.

    Args:
        decoder: The method and its weights.
        state: From `start`. Its memory is reused, so it cannot be used afterwards.
        chunk: Prompt tokens for each pass.

    Returns:
        A state that is ready for `step`.
    """
    return lax.while_loop(
        lambda state: (state.cache.length < state.sequences.to_read).any(),
        lambda state: prefill_chunk(decoder, state, chunk)[0],
        state,
    )


@partial(jax.jit, static_argnames="capacity", donate_argnames="state")
def run_rounds(decoder: Decoder, state: State, rounds: Array | int, capacity: int) -> tuple[State, Round]:
    """Up to `rounds` rounds on the device, stacked in a log of `capacity`. Unused entries emit 0."""
    run = _by_rows(partial(_run_rounds, capacity=capacity), decoder, state, (None, 0, None), (0, 1))
    state, log = run(decoder, state, rounds)
    return lay_out(state, decoder.mesh), log


def _run_rounds(decoder: Decoder, state: State, rounds: Array, capacity: int) -> tuple[State, Round]:
    nodes = jnp.zeros((capacity, len(state.sequences.length), decoder.shape.nodes), jnp.int32)
    steps = jnp.zeros((*nodes.shape[:2], decoder.shape.levels + 1), jnp.int32)
    tree = Tree(nodes, nodes, nodes.astype(bool), nodes.astype(jnp.float32))
    experts = None if experts_used(state.cache) is None else jnp.zeros(nodes.shape[:2])
    log = Round(tree, steps, Emitted(steps, steps[..., 0], *[steps.astype(jnp.float32)] * 2), experts)

    def unfinished(carry: tuple[Array, State, Round]) -> Array:
        return (carry[0] < jnp.minimum(rounds, capacity)) & carry[1].sequences.active.any()

    def one_more(carry: tuple[Array, State, Round]) -> tuple[Array, State, Round]:
        index, state, log = carry
        state, round = step(decoder, state)
        return index + 1, state, jax.tree.map(lambda entries, entry: entries.at[index].set(entry), log, round)

    carry = jnp.int32(0), state, log
    if decoder.control_flow == "loops":
        _, state, log = lax.while_loop(unfinished, one_more, carry)
    else:
        # The host can count turns without waiting for the device, which skips those that are not needed. With tensor
        # parallelism the host must read this one condition, since NCCL cannot run in a conditional of a CUDA graph.
        _, state, log = lax.fori_loop(
            0, capacity, lambda _, c: lax.cond(unfinished(c), one_more, lambda c: c, c), carry
        )
    return state, log


def compiler_options(decoder: Decoder) -> Mapping[str, Any]:
    """For the `jit` around a round."""
    return {} if on_cpu() else GPU_OPTIONS[decoder.control_flow]


@partial(jax.jit, static_argnames=("pages", "window_pages"))
def allocate(
    decoder: Decoder, sequences: Sequences, pages: int | None = None, window_pages: int | None = None
) -> State:
    """An empty state. Each row has pages of its own, unless the sizes of an engine's pools are given."""
    spec = replace(decoder.spec(*sequences.tokens.shape), pages=pages, window_pages=window_pages)
    return first_state(decoder, sequences, decoder.target.init_cache(spec), spec)


def first_state(decoder: Decoder, sequences: Sequences, empty_cache: Any, spec: StateSpec | None = None) -> State:
    spec = spec or decoder.spec(*sequences.tokens.shape)
    _layers_read(decoder, empty_cache)  # To refuse a wrong layer before anything compiles.
    of_one_row = decoder.verifier and decoder.verifier.initial_state()
    verifier_state = jax.tree.map(
        lambda value: jnp.repeat(jnp.asarray(value, jnp.result_type(value))[None], spec.batch, axis=0), of_one_row
    )
    state = State(sequences, empty_cache, decoder.drafter.init(spec), verifier_state, empty_store(decoder))
    return lay_out(state, decoder.mesh)


def empty_store(decoder: Decoder) -> NgramStore | None:
    tokens = decoder.drafter.shared_tokens
    return NgramStore.empty(tokens, decoder.target.vocab_size) if tokens else None
