"""The checks of an audit. Each raises a `JspecError` that says what is wrong."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jspec import decode
from jspec.common.errors import JspecError, require
from jspec.common.pytrees import take_rows
from jspec.core.protocols import Commit, claims_lossless
from jspec.core.settings import Settings
from jspec.core.tree import Tree, TreeShape
from jspec.decode import Decoder, Round, State
from jspec.engine.prompting import start
from jspec.evaluation.bias import Distance, find_bias, greedy_distance, sampled_distance
from jspec.evaluation.toy import exact_distribution, greedy_outputs, sampled_outputs
from jspec.models.model import Model

ROWS, MAX_LENGTH, CHUNK = 128, 32, 8
SAMPLES = 8192  # For each distribution.
SAMPLED_PROMPT = (0, 1, 2, 0, 1, 3, 4, 2, 1, 0, 4, 4, 1)  # With repeats, so that matching drafters propose.
SAMPLINGS = (
    Settings(temperature=1.0, max_new_tokens=4),
    Settings(temperature=1.4, top_k=4, top_p=0.9, repetition_penalty=1.3, max_new_tokens=4),
)


class Runs:
    """Decodes batches of one size, and counts how often the round is traced."""

    def __init__(self, decoder: Decoder, reference: Model):
        self.decoder, self.traces = decoder, 0
        self.reference = reference  # A copy of the target that no method has been given, and so none has changed.
        self.is_lossy, self.distances = claims_lossless(decoder.verifier) is False, list[Distance]()
        rng = np.random.default_rng(0)
        self.prompts = [rng.integers(0, decoder.target.vocab_size, rng.integers(1, 20)).tolist() for _ in range(ROWS)]

        @jax.jit
        def step(decoder: Decoder, state: State) -> tuple[State, Round]:
            self.traces += 1
            return decode.step(decoder, state)

        self.step = step

    def start(self, prompts: Sequence[Sequence[int]], settings: Settings) -> State:
        return decode.prefill(self.decoder, start(self.decoder, prompts, settings, MAX_LENGTH), CHUNK)

    def checked_step(self, state: State) -> tuple[State, Round]:
        state, round = self.step(self.decoder, state)
        reached = np.take_along_axis(np.asarray(round.tree.valid), np.asarray(round.path), axis=1)
        require(reached.all(), "The verifier accepted a node that is not valid.")
        return state, round

    def finish(self, state: State) -> tuple[list[list[int]], np.ndarray]:
        """Each row's output, and the tokens that it emitted in each round."""
        counts = []
        for _ in range(MAX_LENGTH):
            if not state.sequences.active.any():
                break
            state, round = self.checked_step(state)
            counts.append(np.asarray(round.emitted.count))
        return state.sequences.outputs(), np.pad(np.array(counts).T, ((0, 0), (0, MAX_LENGTH - len(counts))))


def _stable_state(runs: Runs) -> None:
    decoder, state = runs.decoder, start(runs.decoder, runs.prompts, SAMPLINGS[0], MAX_LENGTH)
    drafter = decoder.drafter

    def layout(tree: Any) -> dict[str, str]:
        return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in jax.tree.leaves_with_path(tree)}

    for path, array in jax.tree.leaves_with_path(state.drafter):
        require(
            array.shape[:1] == (ROWS,),
            f"state{jax.tree_util.keystr(path)} has shape {array.shape}: it is not batch-first.",
        )
    tokens = np.zeros((ROWS, 3), np.int32)
    features = np.zeros((ROWS, 3, len(decoder.taps) * decoder.target.hidden_size), np.float32)
    commit = Commit(tokens, features, tokens[:, 0], tokens[:, 0])  # type: ignore[arg-type]
    after = {
        "observe": jax.eval_shape(drafter.observe, state.drafter, commit),
        "propose": jax.eval_shape(_raw_tree, decoder, state)[1],
    }
    for method, result in after.items():
        require(
            layout(result) == layout(state.drafter),
            f"{method} turns the state from {layout(state.drafter)} into {layout(result)}.",
        )

    carried = jax.eval_shape(decode.step, decoder, state)[0].verifier if state.verifier is not None else None
    require(
        layout(carried) == layout(state.verifier),
        f"verify turns its state from {layout(state.verifier)} into {layout(carried)}.",
    )

    state = runs.start(runs.prompts, SAMPLINGS[0])
    tree, proposed = _raw_tree(decoder, state)
    idle = jax.jit(type(drafter).observe)(drafter, state.drafter, commit.replace(next_token=state.sequences.newest))
    for cause, own in (("Proposing", proposed), ("Observing a commit whose count is 0", idle)):
        again = _raw_tree(decoder, state.replace(drafter=own))[0]
        require((again.tokens * again.valid == tree.tokens * tree.valid).all(), f"{cause} changes the next proposal.")


_raw_tree = jax.jit(decode.unchecked_proposal)


def _well_formed_trees(runs: Runs) -> None:
    decoder = runs.decoder
    for settings in (Settings(max_new_tokens=10), replace(SAMPLINGS[1], max_new_tokens=10)):
        state = runs.start(runs.prompts, settings)
        for _ in range(3):
            trees = jax.device_get(_raw_tree(decoder, state)[0])
            for name in ("tokens", "parents", "valid", "scores"):
                shape, wanted = getattr(trees, name).shape, (ROWS, decoder.shape.nodes)
                require(shape == wanted, f"{name} has shape {shape}, not (batch, shape.nodes) = {wanted}.")
            for row, root in enumerate(np.asarray(state.sequences.newest)):
                check_tree(take_rows(trees, row), root, decoder.shape, decoder.target.vocab_size)
            state = runs.step(decoder, state)[0]


def check_tree(tree: Tree, root: int, shape: TreeShape, vocab_size: int) -> None:
    """Raise a JspecError that names the first fault of one row's tree."""
    require(
        tree.tokens[0] == root and tree.parents[0] == -1 and tree.valid[0],
        "Node 0 must be the newest token, valid, with parent -1.",
    )
    depths, children = {0: 0}, dict[int, list[int]]()
    for node in np.flatnonzero(tree.valid)[1:].tolist():
        parent, token = int(tree.parents[node]), int(tree.tokens[node])
        require(parent in depths, f"Node {node} has the parent {parent}, which is not an earlier, valid node.")
        require(0 <= token < vocab_size, f"Node {node} has the token {token}, outside the vocabulary.")
        require(token not in children.setdefault(parent, []), f"Node {parent} has the token {token} as a child twice.")
        depths[node] = depths[parent] + 1
        children[parent].append(token)
        require(depths[node] <= shape.depth, f"Node {node} is deeper than shape.depth, {shape.depth}.")
        require(
            len(children[parent]) <= shape.width, f"Node {parent} has more children than shape.width, {shape.width}."
        )
        require(
            tree.scores[node] <= tree.scores[parent] + 1e-6,
            f"Node {node} has the score {tree.scores[node]}, which is not at most its parent's.",
        )
        if tree.draft_probs is not None:
            probs = tree.draft_probs[parent]
            require(
                abs(probs.sum() - 1) < 1e-3 and probs[token] > 0,
                f"draft_probs of node {parent} is not a distribution that could give its children.",
            )


def _independent_rows(runs: Runs) -> None:
    for settings in (Settings(max_new_tokens=10), replace(SAMPLINGS[0], max_new_tokens=10)):
        outputs, rounds = runs.finish(runs.start(runs.prompts, settings))
        # Half of the rows again, from their prompts on, in other places and each beside a copy of itself.
        order = np.repeat(np.arange(ROWS // 2)[::-1], 2)
        moved = take_rows(start(runs.decoder, runs.prompts, settings, MAX_LENGTH), order)
        moved_outputs, moved_rounds = runs.finish(decode.prefill(runs.decoder, moved, CHUNK))
        same = moved_outputs == [outputs[row] for row in order] and (moved_rounds == rounds[order]).all()
        require(same, "A row's tokens or rounds change with its place in the batch, or with its neighbours.")


def _greedy_output(runs: Runs) -> None:
    if runs.is_lossy:
        brief = Settings(max_new_tokens=SAMPLINGS[0].max_new_tokens)
        outputs = runs.finish(runs.start(runs.prompts, brief))[0]
        runs.distances.append(greedy_distance(outputs, greedy_outputs(runs.reference, runs.prompts, brief)))
    for settings in (Settings(max_new_tokens=10), Settings(max_new_tokens=10, repetition_penalty=1.5)):
        expected = greedy_outputs(runs.reference, runs.prompts, settings)
        _require_same(runs.prompts, runs.finish(runs.start(runs.prompts, settings))[0], expected)


def same_text(runs: Runs) -> None:
    settings = replace(SAMPLINGS[1], max_new_tokens=10)
    state = runs.start(runs.prompts, settings)
    expected = sampled_outputs(runs.reference, runs.prompts, settings, state.sequences.key)
    _require_same(runs.prompts, runs.finish(state)[0], expected)


def _require_same(prompts: Sequence[Any], outputs: Sequence[Any], expected: Sequence[Any]) -> None:
    for prompt, ours, theirs in zip(prompts, outputs, expected, strict=True):
        require(ours == theirs, f"After {prompt} the output is {ours}, but plain decoding gives {theirs}.")


def _sampled_distribution(runs: Runs) -> None:
    biases = []
    for settings in SAMPLINGS:
        counts = _count_outputs(runs, settings)
        # No method has a say in the first token, so the law is that of the rest, given the first tokens as they fell.
        distribution, later = exact_distribution(runs.reference, SAMPLED_PROMPT, settings), tuple(range(1, counts.ndim))
        first = counts.sum(axis=later, keepdims=True) / counts.sum()
        distribution *= first / np.maximum(distribution.sum(axis=later, keepdims=True), 1e-30)
        used = f"temperature {settings.temperature}, top_k {settings.top_k}, top_p {settings.top_p}"
        used += f" and repetition_penalty {settings.repetition_penalty}"
        if runs.is_lossy:
            runs.distances.append(sampled_distance(used, counts, distribution))
        if bias := find_bias(counts, distribution):
            require(runs.is_lossy, f"With {used}, {bias}")  # A lossy rule goes on, to be told every distance.
            biases.append(f"With {used}, {bias} This verifier declares itself lossy.")
    if biases:
        raise JspecError(biases[0])


def _count_outputs(runs: Runs, settings: Settings) -> np.ndarray:
    """How often each output occurs in `SAMPLES` runs. They share one prefill, and a row that ends takes the next."""
    state = begun = runs.start([SAMPLED_PROMPT] * ROWS, settings)
    keys = np.random.default_rng(0).integers(2**32, size=(SAMPLES, 2), dtype=np.uint32)
    counts = np.zeros((runs.reference.vocab_size,) * settings.max_new_tokens)
    started, is_idle = 0, np.ones(ROWS, bool)
    while started < SAMPLES or not is_idle.all():
        # Every run that starts is counted, however long it takes. Otherwise quick outputs would be favoured.
        samples = started + np.cumsum(is_idle) - 1
        starts = is_idle & (samples < SAMPLES)
        state = _restart(state, begun, starts, samples % ROWS, keys[samples % SAMPLES])
        state, _ = runs.checked_step(state)
        tokens, length, limit = jax.device_get((state.sequences.tokens, state.sequences.length, state.sequences.limit))
        ended = (starts | ~is_idle) & (length >= limit)
        np.add.at(counts, tuple(tokens[ended, len(SAMPLED_PROMPT) :].T[: counts.ndim]), 1)
        started, is_idle = started + starts.sum(), length >= limit
    return counts


@jax.jit
def _restart(state: State, begun: State, starts: Any, sources: Any, keys: Any) -> State:
    """The rows that `starts` marks become the rows `sources` of `begun`, with new `keys`."""
    fresh = take_rows(begun, sources)
    fresh = fresh.replace(sequences=fresh.sequences.replace(key=keys))
    return jax.tree.map(lambda new, old: jax.vmap(jax.lax.select)(starts, new, old), fresh, state)


def _one_compilation(runs: Runs) -> None:
    runs.finish(runs.start(runs.prompts, SAMPLINGS[1]))
    require(
        runs.traces == 1,
        f"The round was compiled {runs.traces} times. "
        "Keep the state's dtypes fixed, and change no attribute while decoding.",
    )


CHECKS: dict[str, Callable[[Runs], None]] = {
    "stable state": _stable_state,
    "well-formed trees": _well_formed_trees,
    "independent rows": _independent_rows,
    "greedy output": _greedy_output,
    "sampled law": _sampled_distribution,
    "same text as plain decoding": same_text,
    "one compilation": _one_compilation,
}
