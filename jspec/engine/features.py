"""Keep the features that the target computes while it decodes, so that they need no pass of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.cache.keys_values import KVCache
from jspec.cache.pool import Pool
from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, static
from jspec.core.context import DraftContext
from jspec.core.protocols import Commit, Taps, select_taps
from jspec.core.tree import Tree, TreeShape
from jspec.decode import Decoder, State
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.requests import Request
from jspec.engine.wrapping import Wrapping


class KeepingState(Record):
    inner: Any
    kept: KVCache  # Each token's features pose as its key. So they lie in pages, and a shared prefix has them too.


class Keeping(Wrapping):
    """A drafter that also keeps the features that it observes."""

    kept_taps: Taps = static()
    width: int = static()
    dtype: DTypeLike = static()

    @property
    def taps(self) -> Taps:
        return tuple(dict.fromkeys((*self.kept_taps, *self.inner.taps)))

    def init(self, spec: StateSpec) -> KeepingState:
        width = self.width
        kept = KVCache.of_entries(spec, 1, lambda _, spec: Pool.empty(spec, 1, width, width, width, self.dtype))
        return KeepingState(self.inner.init(spec), kept)

    def observe(self, state: KeepingState, commit: Commit) -> KeepingState:
        own, inners = (select_taps(commit.features, self.taps, taps) for taps in (self.kept_taps, self.inner.taps))
        kept, own = state.kept, own[:, :, None]
        pool = kept.layers[0].written("xla", kept.table, own, own, kept.length)
        inner = self.inner.observe(state.inner, commit.replace(features=inners))
        return KeepingState(inner, kept.with_entries({0: pool}).advance(commit.count))

    def propose(self, key: Array, state: KeepingState, shape: TreeShape, context: DraftContext) -> tuple[Tree, Any]:
        tree, inner = self.inner.propose(key, state.inner, shape, context)
        return tree, state.replace(inner=inner)


def engine_with_features(
    decoder: Decoder, config: EngineConfig, taps: Taps, keep: Callable[[Request, Float[np.ndarray, "T F"]], Any]
) -> Engine:
    """An engine that calls `keep` when a request ends, with the `taps` of all its tokens but the last, which is never
    run. With no taps, it is an engine like any other.
    """
    if not taps:
        return Engine(decoder, config)

    def read_row(request: Request, state: State, row: int) -> None:
        table, pages = np.asarray(state.drafter.kept.table), state.drafter.kept.layers[0].pages
        slots = np.asarray(pages[row * len(pages) // len(table), table[row]]).reshape(-1, pages.shape[-1])
        keep(request, slots[: len(request.prompt_ids) + len(request.token_ids) - 1].copy())

    drafter = Keeping(decoder.drafter, taps, len(taps) * decoder.target.hidden_size, decoder.target.dtype)
    return Engine(decoder.replace(drafter=drafter), config, on_finish=read_row)
