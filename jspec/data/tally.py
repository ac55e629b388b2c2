"""Count, by cause, whatever is left out or cut on the way from a file to a corpus."""

from dataclasses import dataclass, field
from typing import Literal

from jspec.common.errors import JspecError

BadRows = Literal["refuse", "skip"]
FAILED = "rows left for a later run: their request failed"


class BadRow(JspecError):
    """A row that cannot be used. Rows with the same `cause` are counted together, and `detail` is this row's own."""

    def __init__(self, cause: str, detail: str = ""):
        super().__init__(f"{cause} ({detail})" if detail else cause)
        self.cause = cause


@dataclass
class Tally:
    counts: dict[str, tuple[int, str]] = field(default_factory=dict)  # For each cause: how often, and where first.

    def add(self, cause: str, place: str, count: int = 1) -> None:
        if count:
            so_far, first = self.counts.get(cause, (0, place))
            self.counts[cause] = so_far + count, first

    def update(self, other: "Tally") -> None:
        for cause, (count, first) in other.counts.items():
            self.add(cause, first, count)

    def reject(self, row: BadRow, place: str, policy: BadRows) -> None:
        """Count a bad row or refuse it, as `policy` says."""
        if policy == "refuse":
            raise JspecError(f"{place}: {row}. To leave such rows out, use --bad-rows skip.") from None
        self.add(f"rows skipped: {row.cause}", place)

    def lines(self) -> list[str]:
        return [f"{count:>9,} {cause}. The first: {first}." for cause, (count, first) in sorted(self.counts.items())]
