"""The engine's device memory: the pools of pages, the rows that decode, and the lanes in which prompts are read."""

from typing import Any

import jax
import numpy as np

from jspec import decode
from jspec.cache.paging import join_pools, split_pools
from jspec.core.protocols import SampleKey
from jspec.core.sequences import Emitted, Sequences
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN, TreeShape
from jspec.decode import Decoder, Round, State
from jspec.engine import programs
from jspec.engine.backlog import BACKLOG, Backlogged, for_shapes
from jspec.engine.layout import Layout
from jspec.engine.pool import DUMMY, Table
from jspec.engine.programs import Flat
from jspec.engine.shard import COPIED, Tables
from jspec.engine.sizing import allocation
from pallas_kernels.common import on_cpu

# Loading a program evicts every CUDA graph. A graph's next run is launch by launch, and the run after that builds it.
RUNS_TO_BUILD_A_GRAPH = 2
_EVERY_BRANCH = Settings(temperature=1, top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=True)


class Batch:
    """Rows, lanes and snapshots are states without their pages, so moving one copies no cache. The pools are joined to
    one of them for each call. Every method only queues work on the device.
    """

    def __init__(self, decoder: Decoder, layout: Layout, shapes: tuple[TreeShape, ...], rounds_per_call: int):
        self._layout, self._shapes, self._rounds_per_call = layout, shapes, rounds_per_call
        self._decoder = decoder = for_shapes(decoder, shapes)
        self._flat = Flat.of(decoder)
        # Each half of prefill is given only what it reads, so that engines which differ otherwise share its program.
        bare = self._flat.decoder.replace(verifier=None, shape=PLAIN)
        self._target_only = Flat.of(bare.replace(drafter=programs.Listener(decoder.taps)))
        self._drafter_only = Flat.of(bare.replace(target=None))
        pages = (size.pages + 1 for size in (layout.pools[0], layout.pools[-1]))
        sizes = allocation(layout.shards * layout.lanes, layout.max_length, *pages)
        self._lanes, self._pools = split_pools(decode.allocate(self._flat.decoder, **sizes).replace(shared=None))
        self._blank = self.copy_lane(0)
        self._first_verifier_state = jax.device_get(self._blank.verifier)
        self.clear()

    def clear(self) -> None:
        """Go back to the smallest size, with rows that hold anything."""
        self._rows = self._copy(self._lanes, [0] * (self._layout.shards * self._layout.sizes[0]))
        self._owed = 0  # Plain rounds that the drafter has not observed.
        self._empty_the_store()

    def _empty_the_store(self) -> None:
        """The n-grams that requests share belong to no row, so only rounds are given them."""
        self._shared = self._decoder.drafter.shared_tokens and programs.empty_store(self._flat)

    def free(self) -> None:
        """Delete the caches, though the traceback of an interrupted call may still refer to them."""
        for array in jax.tree.leaves((self._pools, self._rows, self._lanes, self._blank, self._shared)):
            array.delete()

    @property
    def state(self) -> State:
        return join_pools(self._rows, self._pools).replace(shared=self._shared)

    @state.setter
    def state(self, state: State) -> None:
        self._shared = state.shared
        self._rows, self._pools = split_pools(state.replace(shared=None))

    @property
    def size(self) -> int:
        return len(self._rows.sequences.length)

    def _copy(self, rows: Any, chosen: Any) -> Any:
        return programs.copy_rows(rows, np.array(chosen, np.int32), self._decoder.mesh)

    def copy_lane(self, lane: int) -> State:
        return self._copy(self._lanes, [lane])

    def copy_row(self, row: int, tables: Tables) -> State:
        if self._owed:
            self._catch_up(tables)
        return self._copy(self._rows, [row])

    def put_row(self, row: int, state: State) -> None:
        self._rows = programs.put_row(self._rows, state, np.int32(row), self._decoder.mesh)

    def resize(self, order: list[int]) -> None:
        self._rows = self._copy(self._rows, order)

    def blank_row(self, sample: SampleKey) -> State:
        return self._blank.replace(cache=self._decoder.target.prepare_row(self._blank.cache, sample))

    def begin(self, lane: int, start: State, sequences: Sequences, verifier_state: Any = None) -> None:
        """Put a request in a lane, with the caches and the drafter of a blank row or a snapshot."""
        verifier_state = self._first_verifier_state if verifier_state is None else verifier_state
        row = start.replace(sequences=sequences, verifier=verifier_state)
        self._lanes = programs.put_row(self._lanes, row, np.int32(lane), self._decoder.mesh)

    def copy_pages(self, lane: int, copies: list[tuple[Table, Table]]) -> None:
        pages = np.full((2, 2, self._layout.shards, COPIED), DUMMY, np.int32)
        for pool, pair in enumerate(copies):
            pages[pool, :, lane // self._layout.lanes, : len(pair[0])] = pair
        self._pools = programs.copy_pages(self._pools, pages, self._decoder.mesh)

    def prefill(self, counts: list[int], tables: Tables) -> Emitted:
        """Read this many tokens in each lane."""
        lanes, chunk = join_pools(self._lanes, self._pools), self._layout.chunk
        width = next(width for width in self._layout.widths if width >= max(counts))
        read, emitted = programs.prefill_target(
            self._target_only, State(lanes.sequences, lanes.cache, None), tables, np.array(counts, np.int32), width,
            chunk if self._layout.lanes * width > chunk else None,
        )  # fmt: skip
        drafter_state = programs.prefill_drafter(self._drafter_only, lanes.drafter, tables, read.drafter)
        self._lanes, self._pools = split_pools(
            lanes.replace(sequences=read.sequences, cache=read.cache, drafter=drafter_state)
        )
        return emitted

    def run(self, occupied: list[bool], tables: Tables, rounds: int, shape: TreeShape) -> tuple[Round, Any]:
        """The rounds' log, and a copy of the verifier's state after them."""
        deferred = rounds if shape == PLAIN and isinstance(self._decoder.drafter, Backlogged) else 0
        if self._owed and (not deferred or self._owed + deferred > BACKLOG):
            self._catch_up(tables)
        self._owed += deferred
        state, log = programs.jitted_rounds(**decode.compiler_options(self._decoder))(
            self._flat, self.state, np.array(occupied), np.int32(rounds), shape, self._rounds_per_call, tables
        )
        self.state = state
        return log, None if state.verifier is None else self._copy(state.verifier, range(self.size))

    def _catch_up(self, tables: Tables) -> None:
        state, self._owed = self.state, 0
        self.state = state.replace(drafter=programs.catch_up(self._flat, state.drafter, tables))

    def warm_up(self) -> None:
        """Compile every program, and then build its CUDA graphs. On a mesh, each branch of a round has its own."""
        again = [] if on_cpu() else [Settings(), _EVERY_BRANCH] * RUNS_TO_BUILD_A_GRAPH
        for settings in [Settings(), *again]:
            self._run_every_program(settings)
        self._empty_the_store()
        jax.block_until_ready(self.state)

    def warm_up_rounds(self, occupied: list[bool], tables: Tables) -> None:
        """As `warm_up`, but only for the rounds at this size, and with no harm to the rows: it runs 0 rounds."""
        for shape in self._shapes * (1 if on_cpu() else 1 + RUNS_TO_BUILD_A_GRAPH):
            jax.block_until_ready(self.run(occupied, tables, 0, shape))

    def _run_every_program(self, settings: Settings) -> None:
        """One row really decodes, on the dummy page, since even a compiled round is slow the first time."""
        layout = self._layout
        lanes, sizes = layout.shards * layout.lanes, [layout.shards * size for size in layout.sizes]

        def no_pages(rows: int) -> Tables:
            return [np.full((rows, layout.table), DUMMY, np.int32) for _ in layout.pools]

        if layout.snapshots:
            self.copy_pages(0, [])
        for width in layout.widths:
            self.begin(0, self._blank, Sequences.of([0], settings, layout.max_length, 0, 0))
            self.prefill([width] + [0] * (lanes - 1), no_pages(lanes))
        for size in sizes:
            if size != self.size:
                self.resize([0] * size)
            for shape in self._shapes:
                self.put_row(0, self.copy_lane(0))
                self.run([True] + [False] * (size - 1), no_pages(size), 1, shape)
            self.put_row(0, self.copy_row(0, no_pages(size)))
        for size in reversed(sizes[:-1]):
            self.resize([0] * size)
