"""The sizes that an engine's scheduler and its device memory agree on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PoolSize:
    pages: int  # Not counting the dummy page.
    most: int  # The most pages that one request holds at once.
    window: int = 0  # If not 0, a request keeps only this many slots behind its newest.


@dataclass(frozen=True)
class Layout:
    """A data shard has its own rows, lanes, pools and snapshots. Every count here but `batch_size` is for one shard."""

    shards: int
    batch_size: int
    sizes: tuple[int, ...]  # The numbers of rows that are compiled, smallest first.
    lanes: int  # Prompts that one pass can read.
    chunk: int  # Tokens that one pass can read.
    chunk_invariant: bool  # Whether the drafter learns the same from a text however that is cut.
    page: int  # Slots in a page.
    scratch: int  # Slots that a round writes past a row's text.
    max_length: int
    pools: tuple[PoolSize, ...]  # For layers that see every token, and then for those with a window, if any.
    snapshots: int  # The most that are kept. With 0, nothing is shared.

    @property
    def grain(self) -> int:
        """A prompt is cut only at multiples of this, so that no hit or neighbour changes what a drafter learns."""
        return 1 if self.chunk_invariant else self.chunk

    @property
    def widths(self) -> tuple[int, ...]:
        """The tokens that a lane has room for, in each pass that is compiled. After a hit little is left to read, but
        padding attends to the whole prefix too. Where that can be long, a narrow pass is worth its compiling.
        """
        narrow = self.snapshots and self.lanes > 1 and self.max_length > 512 and self.chunk // 16
        return (narrow, self.chunk) if narrow else (self.chunk,)

    def pages_for(self, length: int) -> int:
        """The pages under a text of this length, and under the tree after it."""
        return -(-(length + self.scratch) // self.page)

    @property
    def table(self) -> int:
        """Entries in a page table."""
        return self.pages_for(self.max_length)
