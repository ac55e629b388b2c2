"""A corpus on disk: a header, and shards that any number of writers add to.

A writer's shards are WRITER-00000.arrow and so on. Each holds its writer's progress, so one rename commits both.
It also lists the sources whose request failed, and those that it tried again.
"""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.data.sample import CorpusSample
from jspec.data.sample_table import SampleTable
from jspec.data.shard import Shard
from jspec.data.tally import FAILED, Tally
from jspec.storage.files import is_read_only, locked, read_json
from jspec.storage.identity import claim
from jspec.storage.migrations.corpora import FORMAT, drop_samples_file, find_failed_rows, unsharded_rows

HEADER_FILE = "corpus.json"
SHARD_TOKENS, SHARD_SECONDS = 4_000_000, 60  # A shard is written when it reaches either.
_SHARD_NAME = re.compile(r"(part-\d+-of-\d+|added-.+)-(\d{5,})\.arrow")
_PART = re.compile(r"part-(\d+)-of-(\d+)")


def part_name(index: int, count: int) -> str:
    return f"part-{index}-of-{count}"


def _shards_by_writer(folder: Path, writer: str = "*") -> dict[str, list[Shard]]:
    if rows := unsharded_rows(folder / HEADER_FILE):
        samples, order = list(map(CorpusSample.from_json, rows)), [row["index"] for row in rows]
        return {part_name(0, 1): [Shard.of(samples, order, next=max(order) + 1, finished=True)]}
    names = (_SHARD_NAME.fullmatch(path.name) for path in folder.glob(f"{writer}-*.arrow"))
    found: dict[str, list[Shard]] = {}
    for writer, number, name in sorted((name[1], int(name[2]), name[0]) for name in names if name):
        own = found.setdefault(writer, [])
        require(
            number == len(own),
            f"The shard {folder / writer}-{len(own):05}.arrow is missing. Restore it from a copy, or delete that "
            "writer's later shards, and run `jspec corpus` again.",
        )
        shard = Shard.open(folder / name)
        if part := _PART.fullmatch(writer):
            first, index, count = own[-1].notes["next"] if own else 0, int(part[1]), int(part[2])
            find_failed_rows(
                shard.notes, range(first + (index - first) % count, shard.notes["next"], count), shard.order
            )
        own.append(shard)
    return found


def read_samples(folder: Path, quiet: bool = False) -> SampleTable:
    """Parts are interleaved as one process would have written them. What was appended follows, oldest first."""
    shards = _shards_by_writer(folder)
    parts = [shard for writer, own in shards.items() if _PART.fullmatch(writer) for shard in own]
    added = [shard for writer, own in shards.items() if not _PART.fullmatch(writer) for shard in own]
    counts = {int(found[2]) for writer in shards if (found := _PART.fullmatch(writer))}
    due = [part_name(index, count) for count in counts for index in range(count)]
    unfinished = [name for name in due if name not in shards or not shards[name][-1].notes["finished"]]
    if unfinished and not quiet:
        warn(f"The corpus {folder} is not finished ({', '.join(unfinished[:5])}). What is there so far is used.")
    table = SampleTable(parts or [Shard.of([])])
    table = table.take(np.argsort(table.column("order").to_numpy(), kind="stable"))
    return SampleTable.joined([table, SampleTable(added)]) if added else table


def read_tally(shards: Sequence[Shard]) -> Tally:
    tally = Tally()
    for shard in shards:
        tally.update(Tally(shard.notes.get("tally", {})))
    for place_and_cause in failed_rows(shards).values():
        tally.add(FAILED, place_and_cause)
    return tally


def failed_rows(shards: Sequence[Shard]) -> dict[int, str]:
    """The sources whose last try failed, each with its place and the cause."""
    failed: dict[int, str] = {}
    for shard in shards:
        for source in shard.notes.get("retried", ()):
            failed.pop(source, None)
        failed |= dict(shard.notes.get("failed", ()))
    return failed


def require_own(folder: Path) -> None:
    """Refuse a folder that holds other files, before a lock file is put into it."""
    # The header is looked for in the same listing, since another writer may be starting the corpus just now.
    names = sorted(entry.name for entry in folder.glob("[!.]*"))
    if HEADER_FILE in names:
        read_json(folder / HEADER_FILE, FORMAT)
    else:
        require(not names, f"{folder} already holds other files ({', '.join(names[:3])}). Use an empty folder.")


class ShardWriter:
    """Gathers samples, and writes them a shard at a time. With no folder, it keeps the shards in memory."""

    def __init__(self, folder: Path | None = None, name: str = "", header: Mapping[str, Any] | None = None):
        self._folder, self._name, self._header = folder, name, header
        self.shards = _shards_by_writer(folder, name).get(name, []) if folder else []
        self.next = self.shards[-1].notes["next"] if self.shards else 0  # The first source that has not been tried.
        self.tokens = sum(shard.notes["tokens"] for shard in self.shards)
        self._start_shard()

    @property
    def is_finished(self) -> bool:
        return bool(self.shards) and self.shards[-1].notes["finished"]

    def _start_shard(self) -> None:
        self._pending: list[tuple[int, Sequence[CorpusSample], Tally]] = []
        self._size, self._started = 0, time.monotonic()

    def add(self, source: int, samples: Sequence[CorpusSample], tally: Tally | None = None) -> None:
        """Add the samples of one source, such as a row of a file, and what was left out of it."""
        self._pending.append((source, samples, tally or Tally()))
        self.tokens += sum(sample.tokens for sample in samples)
        self._size += sum(len(sample.token_ids) for sample in samples)
        if self._size >= SHARD_TOKENS or time.monotonic() - self._started > SHARD_SECONDS:
            self.flush()

    def flush(self, finished: bool = False) -> None:
        if not self._pending and (not finished or self.is_finished):
            return
        tally, failed, sources = Tally(), [], [source for source, *_ in self._pending]
        for source, _, own in self._pending:
            if FAILED in own.counts:
                failed.append((source, own.counts[FAILED][1]))
            else:
                tally.update(own)
        samples = list(itertools.chain.from_iterable(own for _, own, _ in self._pending))
        order = [source for source, own, _ in self._pending for _ in own]
        following, retried = max([self.next - 1, *sources]) + 1, [one for one in sources if 0 <= one < self.next]
        shard = Shard.of(
            samples, order, next=following, finished=finished, tally=tally.counts, failed=failed, retried=retried
        )
        if self._folder is not None:
            path = self._folder / f"{self._name}-{len(self.shards):05}.arrow"
            # While a folder holds no shard, a writer with other settings may claim it.
            with contextlib.nullcontext() if self.shards else _claimed(self._folder, self._header):
                shard.write(path)
            shard = Shard.open(path)
        self.shards, self.next = [*self.shards, shard], following
        self._start_shard()


@contextlib.contextmanager
def _claimed(folder: Path, header: Mapping[str, Any] | None) -> Iterator[None]:
    with locked(folder, wait=True, quiet=True):
        if header is not None:
            notes = {key: value for key, value in header.items() if key != "settings"}
            claim(folder / HEADER_FILE, FORMAT, header["settings"], **notes)
        yield


def _prepare_to_write(folder: Path, name: str) -> None:
    """Store samples that are not yet in a shard, and delete what a killed writer left."""
    if unsharded_rows(folder / HEADER_FILE):
        _shards_by_writer(folder)[part_name(0, 1)][0].write(folder / f"{part_name(0, 1)}-00000.arrow")
    drop_samples_file(folder / HEADER_FILE)
    for leftover in folder.glob(f".*.tmp.{name}-*.arrow"):
        leftover.unlink()


@contextlib.contextmanager
def shard_writer(folder: Path | None, name: str, header: Mapping[str, Any] | None) -> Iterator[ShardWriter]:
    """The only writer of its `name` in `folder`, which must be new or have this `header`. None takes any corpus.

    What was gathered is written even if the block fails.
    """
    with contextlib.ExitStack() as stack:
        if folder is not None:
            require_own(folder)
            stack.enter_context(locked(folder, name=f".{name}.lock"))
            with _claimed(folder, header):
                if not is_read_only(folder):  # A finished corpus is recognised in a read-only folder too.
                    _prepare_to_write(folder, name)
        writer = ShardWriter(folder, name, header)
        try:
            yield writer
        except BaseException:
            with contextlib.suppress(JspecError):  # The first error says more.
                if writer.tokens:
                    writer.flush()
            raise
        writer.flush(finished=True)
