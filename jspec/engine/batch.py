"""The engine's device memory: a batch of rows that decode, and one row that prefills."""

from bisect import bisect_right
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh
from jaxtyping import Array

from jspec import decode
from jspec.cache.spec import lay_out
from jspec.common.errors import JspecError
from jspec.common.memory import device_memory, memory_advice, readable_size
from jspec.common.pytrees import Record, static, take_rows
from jspec.common.sharding import place
from jspec.core.protocols import Commit, SampleKey, Taps
from jspec.core.sequences import Emitted, Sequences
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN, TreeShape
from jspec.decode import Decoder, Round, State
from jspec.engine.backlog import BACKLOG, Backlogged
from jspec.engine.config import EngineConfig
from pallas_kernels.common import on_cpu

# Loading a program evicts every CUDA graph. A graph's next run is launch by launch, and the run after that builds it.
RUNS_TO_BUILD_A_GRAPH = 2
_EVERY_BRANCH = Settings(temperature=1, top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=True)


class Flat(Record):
    """A decoder flattened once. Walking a model's modules on every call would cost milliseconds."""

    leaves: list[Array]
    structure: Any = static()

    @classmethod
    def of(cls, decoder: Decoder) -> "Flat":
        leaves, structure = jax.tree.flatten(decoder)
        return cls(place(leaves, decoder.mesh), structure)

    @property
    def decoder(self) -> Decoder:
        return jax.tree.unflatten(self.structure, self.leaves)


@partial(jax.jit, donate_argnames="cache")
def _begin(flat: Flat, cache: Any, sequences: Sequences) -> State:
    return decode.first_state(flat.decoder, sequences, cache.reset())


class _Listener(Record):
    """Stands in for a drafter while the target reads a prompt. Its state is the commit that it was shown."""

    taps: Taps = static()

    def observe(self, state: None, commit: Commit) -> Commit:
        return commit


@partial(jax.jit, static_argnames="size", donate_argnames="state")
def _prefill_target(flat: Flat, state: State, size: int, most: Array) -> tuple[State, Emitted]:
    return decode.prefill_chunk(flat.decoder, state, size, most)


@partial(jax.jit, donate_argnames="drafter_state")
@jax.named_scope("prefill")
def _prefill_drafter(flat: Flat, drafter_state: Any, commit: Commit) -> Any:
    decoder = flat.decoder
    return lay_out(decode.observe(decoder, drafter_state, commit), decoder.mesh)


@partial(jax.jit, static_argnames="mesh")
def _copy_for(sequences: Sequences, row: State, mesh: Mesh | None) -> State:
    return lay_out(jax.tree.map(jnp.copy, row.replace(sequences=sequences)), mesh)


@partial(jax.jit, static_argnames="mesh", donate_argnames="state")
def _insert(state: State, row: State, slot: Array, mesh: Mesh | None) -> State:
    return lay_out(
        jax.tree.map(lambda rows, new: jax.lax.dynamic_update_slice_in_dim(rows, new, slot, 0), state, row), mesh
    )


def _rounds(
    flat: Flat, state: State, occupied: Array, rounds: Array, shape: TreeShape, capacity: int
) -> tuple[State, Round]:
    decoder = flat.decoder.replace(shape=shape)
    if isinstance(decoder.drafter, Backlogged):
        decoder = decoder.replace(drafter=decoder.drafter.replace(deferring=shape == PLAIN))
    sequences = state.sequences.replace(limit=jnp.where(occupied, state.sequences.limit, 0))
    return decode.run_rounds(decoder, state.replace(sequences=sequences), rounds, capacity)


@cache
def jitted_rounds(**options: Any) -> Any:
    return jax.jit(_rounds, static_argnames=("shape", "capacity"), donate_argnames="state", compiler_options=options)


@partial(jax.jit, donate_argnames="drafter_state")
def _catch_up(flat: Flat, drafter_state: Any) -> Any:
    decoder = flat.decoder
    return lay_out(decoder.drafter.catch_up(drafter_state), decoder.mesh)  # type: ignore[attr-defined]


@partial(jax.jit, static_argnames="mesh")
def _take_rows(state: State, rows: Array, mesh: Mesh | None) -> State:
    return lay_out(take_rows(state, rows), mesh)


class Batch:
    """Every method only queues work on the device."""

    def __init__(self, decoder: Decoder, max_length: int, config: EngineConfig, shapes: tuple[TreeShape, ...]):
        self._max_length, self._sizes, self._shapes = max_length, config.compiled_sizes, shapes
        self._config, self._backlog = config, PLAIN in shapes and len(shapes) > 1
        self.chunk, self._rounds_per_call = min(config.chunk, max_length), config.rounds_per_call
        self._owed = 0  # Plain rounds that the drafter has not observed.
        self.use(decoder)
        self._check_memory()
        self.state: State = self._empty(self._sizes[0])
        self.staging: State = self._empty(1)

    def use(self, decoder: Decoder) -> None:
        decoder = decoder.replace(shape=max(decoder.shape, *self._shapes, key=lambda shape: shape.scratch))
        if self._backlog:
            target = decoder.target
            features = len(decoder.taps) * target.hidden_size
            decoder = decoder.replace(drafter=Backlogged(decoder.drafter, features, target.dtype))
        self._decoder, self._flat = decoder, Flat.of(decoder)
        # Each half of prefill is given only what it reads, so that engines which differ otherwise share its program.
        bare = self._flat.decoder.replace(verifier=None, shape=PLAIN)
        self._target_only = Flat.of(bare.replace(drafter=_Listener(decoder.taps)))
        self._drafter_only = Flat.of(bare.replace(target=None))
        self._after_prefix: State | None = None

    def _blank(self, size: int) -> Sequences:
        return take_rows(Sequences.of([], Settings(), self._max_length, 0, 0), np.zeros(size, int))

    def _empty(self, size: int) -> State:
        return decode.allocate(self._decoder, self._blank(size))

    def _check_memory(self) -> None:
        row = decode.allocate.eval_shape(self._decoder, self._blank(1))
        row_bytes, asked = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(row)), self._sizes[-1]

        def needed(batch_size: int) -> int:
            # Changing size holds two batches for a moment. One more row is being prefilled, and one keeps a prefix.
            return row_bytes * (sum(replace(self._config, batch_size=batch_size).compiled_sizes[-2:]) + 2)

        if needed(asked) > (free := _free_bytes(self._decoder.mesh)):
            most = bisect_right(range(1, asked), free, key=needed)
            way_out = f"Lower batch_size to at most {most}, or lower max_length." if most else "Lower max_length."
            sizes = f"need {readable_size(needed(asked))}, but {readable_size(free)} is free"
            problem = f"The caches for batch_size {asked} and max_length {self._max_length} {sizes}."
            raise JspecError(f"{problem} {way_out} {memory_advice()}".strip())

    def free(self) -> None:
        """Delete the caches, though the traceback of an interrupted call may still refer to them."""
        for array in jax.tree.leaves((self.state, self.staging, self._after_prefix)):
            array.delete()

    @property
    def size(self) -> int:
        return len(self.state.sequences.length)

    def begin(self, sequences: Sequences, sample: SampleKey | None = None) -> None:
        cache = self.staging.cache if sample is None else self._decoder.target.prepare_row(self.staging.cache, sample)
        self.staging = _begin(self._flat, cache, sequences)

    def begin_after_prefix(self, sequences: Sequences, shared: int) -> None:
        """Begin with the first `shared` tokens read. They, and the next, must be the same in every call."""
        if self._after_prefix is None:
            self.begin(sequences)
            for start in range(0, shared, self.chunk):
                self.prefill(min(self.chunk, shared - start))
            self._after_prefix = self.staging
        self.staging = _copy_for(sequences, self._after_prefix, self._decoder.mesh)

    def prefill(self, most: int | None = None) -> Emitted:
        row = self.staging
        read, emitted = _prefill_target(
            self._target_only, State(row.sequences, row.cache, None), self.chunk, np.int32(most or self.chunk)
        )
        drafter_state = _prefill_drafter(self._drafter_only, row.drafter, read.drafter)
        self.staging = read.replace(drafter=drafter_state, verifier=row.verifier)
        return emitted

    def insert(self, slot: int) -> None:
        self.state = _insert(self.state, self.staging, np.int32(slot), self._decoder.mesh)

    def fit(self, rows: list[int], wanted: int) -> None:
        """Change to the smallest compiled size with room for `wanted`. If it changed, `rows` now come first."""
        start = self._sizes.index(self.size)
        end = next(index for index, size in enumerate(self._sizes) if size >= wanted)
        direction = 1 if end > start else -1
        for index in range(start, end, direction):  # By neighbours, so that few programs are needed.
            order = np.array(rows + [0] * (self._sizes[index + direction] - len(rows)), np.int32)
            self.state, rows = _take_rows(self.state, order, self._decoder.mesh), list(range(len(rows)))

    def run(self, occupied: list[bool], rounds: int, shape: TreeShape) -> Round:
        deferred = rounds if self._backlog and shape == PLAIN else 0
        if self._owed and (not deferred or self._owed + deferred > BACKLOG):
            self._catch_up()
        self._owed += deferred
        run = jitted_rounds(**decode.compiler_options(self._decoder))
        self.state, log = run(
            self._flat, self.state, np.array(occupied), np.int32(rounds), shape, self._rounds_per_call
        )
        return log

    def _catch_up(self) -> None:
        self.state, self._owed = self.state.replace(drafter=_catch_up(self._flat, self.state.drafter)), 0

    def warm_up(self, shares_prefix: bool) -> None:
        """Compile every program, and then build its CUDA graphs. On a mesh, each branch of a round has its own."""
        again = [] if on_cpu() else [Settings(), _EVERY_BRANCH] * RUNS_TO_BUILD_A_GRAPH
        for settings in [Settings(), *again]:
            self._run_every_program(settings, shares_prefix)
        jax.block_until_ready(self.state)

    def warm_up_rounds(self, occupied: list[bool]) -> None:
        """As `warm_up`, but only for the rounds at this size, and with no harm to the rows: it runs 0 rounds."""
        for shape in self._shapes * (1 if on_cpu() else 1 + RUNS_TO_BUILD_A_GRAPH):
            jax.block_until_ready(self.run(occupied, 0, shape))

    def _run_every_program(self, settings: Settings, shares_prefix: bool) -> None:
        """One row really decodes, since even a compiled round is slow the first time."""
        sequences = Sequences.of([0], settings, self._max_length, 0, 0)
        self.begin(sequences)
        if shares_prefix:
            self.staging = _copy_for(sequences, self.staging, self._decoder.mesh)
        self.prefill()
        for size in self._sizes:
            self.fit([], size)
            for shape in self._shapes:
                self.insert(0)
                self.run([True] + [False] * (size - 1), 1, shape)
            if self._backlog:
                self._catch_up()
        self.fit([], 1)


def _free_bytes(mesh: Mesh | None) -> int:
    if (memory := device_memory()) is None:
        return psutil.virtual_memory().available
    in_use, limit = memory
    return (limit - in_use) * (mesh.size if mesh else 1)
