"""Engines of one size, so that tests share compiled programs, and a drafter that follows a script."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from jspec.core.context import DraftContext
from jspec.core.sequences import Sequences
from jspec.decode import allocate
from jspec.evaluation.toy import greedy_outputs
from tests.support.models import VOCAB, make_drafter, tiny_target

ENDLESS = jspec.Settings(max_new_tokens=24, end_tokens=())
step = jax.jit(jspec.step)


@functools.cache
def decoder_for(name, verifier="match", coupled=None):
    target = tiny_target()
    tree = {} if name == "none" else {"depth": 3, "width": 4, "nodes": 12}
    return jspec.build_decoder(target, make_drafter(name, target), verifier, coupled=coupled, **tree)


def engine_for(decoder, **config):
    decoder = decoder_for(decoder) if isinstance(decoder, str) else decoder
    return jspec.Engine(decoder, jspec.EngineConfig(**{"batch_size": 4, "prefill_chunk": 8} | config))


def prefilled(decoder, prompts, settings=ENDLESS, chunk=7):
    """With one `Settings`, or one for each prompt. Decoders with one target and drafter share this program."""
    each = settings if isinstance(settings, list) else [settings] * len(prompts)
    rows = [Sequences.of(prompt, own, 64, row, 0) for row, (prompt, own) in enumerate(zip(prompts, each, strict=True))]
    reader = decoder.replace(verifier=None, shape=jspec.TreeShape(1, 1, 2), control_flow="loops")
    return jspec.prefill(reader, allocate(reader, jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows)), chunk)


def outputs_and_rounds(decoder, prompts, settings=ENDLESS):
    """Each row's new tokens, and the number that each of its rounds emitted. It compiles less than an engine."""
    state, counts = prefilled(decoder, prompts, settings), []
    while not counts or counts[-1].any():
        state, info = step(decoder, state)
        counts.append(np.asarray(info.emitted.count))
    return state.sequences.outputs(), [row[row > 0].tolist() for row in np.transpose(counts)]


def greedy(prompt, count=24):
    """The tiny target's output, recomputed with no cache."""
    return greedy_outputs(tiny_target(), [prompt], jspec.Settings(max_new_tokens=count))[0]


def greedy_context(rows=1, form="loops"):
    return DraftContext(jnp.zeros(rows), jnp.zeros(rows, int), jnp.ones(rows), jnp.ones(rows), control_flow=form)


def paths(tokens, parents, valid=None):
    """A tree as its set of paths from the root, since the order of nodes is free."""
    found = {}
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if valid is None or valid[node]:
            found[node] = (*found.get(int(parent), ()), int(token))
    return set(found.values())


def row_paths(tree, row=0):
    return paths(*(np.asarray(part)[row] for part in (tree.tokens, tree.parents, tree.valid)))


class Scripted(jspec.Drafter):
    """Proposes `text` position by position, each token as the last of its siblings. It keeps what it observes."""

    taps = (0, 2)

    def __init__(self, text):
        self.text = jnp.array([*text, *[0] * (80 - len(text))])

    def init(self, spec):
        return jnp.zeros(spec.batch, jnp.int32), jnp.zeros((spec.batch, spec.slots, 64))

    def observe(self, state, commit):
        write = jax.vmap(lambda rows, start, new: rows.at[start + jnp.arange(len(new))].set(new))
        return state[0] + commit.count, write(state[1], state[0], commit.features)

    def propose(self, key, state, shape, sampling):
        nodes = np.arange(shape.nodes)
        depth, offset = -(-nodes // shape.width), -nodes % shape.width
        tokens = (self.text[state[0][:, None] + depth] + offset) % VOCAB
        parents = jnp.broadcast_to(np.where(nodes, (depth - 1) * shape.width, -1), tokens.shape)
        return jspec.Tree(tokens, parents, jnp.ones(tokens.shape, bool), jnp.zeros(tokens.shape)), state


class RewardsDepth(jspec.Growth):
    """A child would outrank its parent. It also rules out the token 0."""

    def priority(self, candidates, shape):
        step = candidates.log_probs - 0.3 * candidates.ranks + 0.2 * candidates.depth
        return jnp.where(candidates.tokens == 0, -jnp.inf, candidates.parent_priority + step)


def scripted(text, kernel="xla"):
    """Depth 3, with three siblings at each level."""
    return jspec.build_decoder(tiny_target(), Scripted(text), depth=3, width=3, nodes=10, kernel=kernel)


def likeliest_paths(root, children_of, shape):
    """A search with a heap. `children_of(path)` gives tokens and their log-probabilities."""
    heap, found = [(0.0, (root,))], set()
    while heap and len(found) < shape.nodes:
        cost, path = heapq.heappop(heap)
        found.add(path)
        if len(path) <= shape.depth:
            tokens, log_probs = children_of(path)
            for column in np.argsort(-log_probs)[: shape.width]:
                heapq.heappush(heap, (cost - log_probs[column], (*path, int(tokens[column]))))
    return found
