"""An engine on an H100 that is not there: the memory that it would take, and its programs, as shapes."""

from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import jax
import numpy as np
from jax import ShapeDtypeStruct as Shape

import jspec
from experiments.gpu.absent_card import H100_BYTES
from experiments.gpu.programs import CHUNK, bytes_in, random_decoder, with_layers
from jspec import decode
from jspec.cache.paging import page_bytes, split_pools
from jspec.common.memory import SHARE_OF_CARD
from jspec.core.tree import PLAIN
from jspec.engine import programs, sizing
from jspec.engine.shard import COPIED
from pallas_kernels.common import PAGE

LIMIT = int(SHARE_OF_CARD * H100_BYTES)
MAX_LENGTH, MEAN_LENGTH = 8192, 2048


@dataclass(frozen=True)
class AbsentEngine:
    """Its pools are those that the engine chooses for the whole model. Its programs have only `layers` of the target's
    layers. A layer's temporary arrays are freed before the next runs, so more layers need no more scratch.
    """

    config: dict
    arch: str
    rows: int
    layers: int
    node_budget: int | None = None

    @property
    def lengths(self):
        """Long-tailed, and each one token into a page, so that they waste the most."""
        pattern = np.array([8, 4, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1]) * MEAN_LENGTH // 2
        return np.minimum(np.resize(pattern, self.rows) + 1, MAX_LENGTH).tolist()

    @cached_property
    def _whole(self):
        return jax.eval_shape(partial(random_decoder, self.config, self.arch, node_budget=self.node_budget))

    @cached_property
    def _cut(self):
        config = with_layers(self.config, self.layers)
        return jax.eval_shape(partial(random_decoder, config, self.arch, node_budget=self.node_budget))

    @cached_property
    def weights(self):
        """A head holds the target's own embedding, and an MTP layer its output rows too."""
        head = self._whole.drafter.head
        shared = head.embed_tokens, head.lm_head if self.arch == "mtp" else ()
        return bytes_in(self._whole) - bytes_in(shared)

    @cached_property
    def layout(self):
        config = jspec.EngineConfig(batch_size=self.rows, prefill_chunk=CHUNK)
        with mock.patch.object(sizing, "device_memory", lambda: (self.weights, LIMIT)):
            return sizing.plan_layout(self._whole, config, MAX_LENGTH, (self._whole.shape,), self.lengths)

    def memory(self):
        """All but the programs' scratch, at the moment when a batch changes size and every snapshot is in use."""
        layout, (row, pools) = self.layout, split_pools(self._state(self._whole, 1))
        rows = sum(layout.sizes[-2:]) + layout.lanes + layout.snapshots + 1
        return {
            "rows": self.rows,
            "pages needed": sum(map(layout.pages_for, self.lengths)),
            "pages": layout.pools[0].pages,
            "bytes a token": page_bytes(pools.full) // PAGE,
            "weights GB": self.weights / 1e9,
            "pools GB": bytes_in(pools) / 1e9,
            "rows' state GB": rows * bytes_in(row) / 1e9,
        }

    def _state(self, decoder, rows):
        pages = (size.pages + 1 for size in (self.layout.pools[0], self.layout.pools[-1]))
        return decode.allocate.eval_shape(decoder, **sizing.allocation(rows, MAX_LENGTH, *pages))

    def _tables(self, rows):
        return [Shape((rows, self.layout.table), "int32") for _ in self.layout.pools]

    # Each program is a jitted function and its arguments, as `Batch` calls it.

    def rounds(self):
        decoder, capacity = self._cut, jspec.EngineConfig().rounds_per_call
        run = partial(_rounds, decoder.shape, capacity)
        arguments = _flat(decoder), self._state(decoder, self.rows), Shape((self.rows,), bool), Shape((), "int32")
        return jax.jit(run, donate_argnums=1), (*arguments, self._tables(self.rows))

    def prefill(self):
        decoder, lanes = self._cut, self.layout.lanes
        bare = decoder.replace(verifier=None, shape=PLAIN, drafter=programs.Listener(decoder.taps))
        state, read = self._state(decoder, lanes), partial(programs.prefill_target, size=CHUNK, packed=CHUNK)
        arguments = _flat(bare), state.replace(drafter=None), self._tables(lanes), Shape((lanes,), "int32")
        return jax.jit(read, donate_argnums=1), arguments

    def drafters_prefill(self):
        decoder, (read, arguments) = self._cut, self.prefill()
        bare, commit = decoder.replace(verifier=None, shape=PLAIN, target=None), read.eval_shape(*arguments)[0].drafter
        state = self._state(decoder, self.layout.lanes).drafter
        return programs.prefill_drafter, (_flat(bare), state, arguments[2], commit)

    def page_copy(self):
        pools, pages = split_pools(self._state(self._cut, 1))[1], Shape((2, 2, 1, COPIED), "int32")
        return jax.jit(partial(programs.copy_pages, mesh=None), donate_argnums=0), (pools, pages)


def _rounds(shape, capacity, flat, state, occupied, rounds, tables):
    return programs.jitted_rounds()(flat, state, occupied, rounds, shape, capacity, tables)


def _flat(decoder):
    return programs.Flat(*jax.tree.flatten(decoder))
