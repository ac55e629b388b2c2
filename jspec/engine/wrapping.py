"""The base of the drafters that the engine puts around the user's own."""

from jspec.common.pytrees import Record
from jspec.core.protocols import Drafter, Taps


class Wrapping(Record):
    """It asks of the target and of the engine what its `inner` drafter asks."""

    inner: Drafter

    @property
    def taps(self) -> Taps:
        return self.inner.taps

    @property
    def reads_layers(self) -> tuple[int, ...]:
        return self.inner.reads_layers

    @property
    def shared_tokens(self) -> int | None:
        return self.inner.shared_tokens

    def is_chunk_invariant(self) -> bool:
        return self.inner.is_chunk_invariant()
