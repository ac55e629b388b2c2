"""Who holds each page. Only the host knows, and the device is given page tables."""

import numpy as np

from jspec.engine.layout import PoolSize

DUMMY = 0  # The page in a table's unused entries. Idle rows and padding write to it, and no real token reads it.
Table = np.ndarray  # Entry i is the page under slots i * page to (i + 1) * page.


class Pool:
    """A page is free once no request and no snapshot holds it."""

    def __init__(self, size: PoolSize, page: int):
        self.size, self._page = size, page
        self.requests = np.zeros(size.pages + 1, np.int32)  # For each page, how many hold it.
        self.snapshots = np.zeros_like(self.requests)

    @property
    def in_use(self) -> int:
        """Pages that requests hold. The others can be had, if need be by evicting snapshots."""
        return int(np.count_nonzero(self.requests[1:]))

    @property
    def free(self) -> np.ndarray:
        return 1 + np.flatnonzero((self.requests + self.snapshots)[1:] == 0)

    def out_of_view(self, length: int) -> slice:
        """The entries of a table that have left the window after `length` final tokens."""
        oldest = max(length - self.size.window, 0) if self.size.window else 0
        return slice(0, oldest // self._page)

    def cover(self, table: Table, length: int, end: int) -> bool:
        """Give a request with at least `length` final tokens pages up to the slot `end`, and take back those that have
        left its window. False if too few are free.
        """
        gone = self.out_of_view(length)
        self.requests[table[gone]] -= 1
        table[gone] = DUMMY
        missing = gone.stop + np.flatnonzero(table[gone.stop : -(-end // self._page)] == DUMMY)
        if not len(missing):
            return True
        if len(pages := self.free[: len(missing)]) < len(missing):
            return False
        table[missing] = pages
        self.requests[pages] += 1
        return True
