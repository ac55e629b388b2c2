"""One file of a corpus: an Arrow table of samples, with totals, so that training need not count its tokens."""

import base64
import itertools
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jspec.common.errors import JspecError, require
from jspec.data.sample import CorpusSample, prompt_digest
from jspec.storage.files import atomic
from jspec.storage.identity import digest


class Shard:
    """The tokens stay on the disk. Each sample's are checked when they are read, and all else when it is opened."""

    def __init__(self, batch: pa.RecordBatch, path: Path | None = None):
        self.batch, self.path = batch, path
        self.notes: dict[str, Any] = json.loads(batch.schema.metadata[b"notes"])
        self._tokens, self._token_ends = _values_and_ends(batch["token_ids"])
        self._spans, self._span_ends = _values_and_ends(batch["spans"])
        self._checks = batch["crc32"].to_numpy()

    @classmethod
    def of(cls, samples: Sequence[CorpusSample], order: Sequence[int] | None = None, **notes: Any) -> "Shard":
        """`order` places each sample among those of other shards."""
        ids = [np.ascontiguousarray(sample.token_ids, np.int32) for sample in samples]
        spans = [list(map(int, itertools.chain(*sample.spans))) for sample in samples]
        for own, bounds in zip(ids, spans, strict=True):
            in_order = sorted(bounds) == bounds and 0 <= min(bounds, default=0) <= max(bounds, default=0) <= len(own)
            if not in_order or own.min(initial=0) < 0:
                raise JspecError(f"A sample's ids must be 0 or more, and its spans {bounds} in order and inside it.")
        tokens, ends = np.concatenate([np.zeros(0, np.int32), *ids]), np.cumsum([0, *map(len, ids)])
        prompts = [own[: bounds[0]].tolist() if bounds else None for own, bounds in zip(ids, spans, strict=True)]
        columns = {
            "token_ids": pa.LargeListArray.from_arrays(ends, tokens),
            "spans": pa.array(spans, pa.large_list(pa.int32())),
            "order": pa.array(range(len(ids)) if order is None else order, pa.int64()),
            "prompt": pa.array([sample.prompt for sample in samples], pa.string()),
            "prompt_ids": pa.array(["" if own is None else prompt_digest(own) for own in prompts], pa.string()),
            "digest": pa.array(
                [digest([own.tolist(), one.spans]) for own, one in zip(ids, samples, strict=True)], pa.string()
            ),
            "crc32": pa.array([zlib.crc32(own.data) for own in ids], pa.uint32()),
        }
        counts = np.stack(np.unique(supervised_ids(samples), return_counts=True)).astype("<i8")
        notes |= {"tokens": int(counts[1].sum()), "largest_id": int(tokens.max(initial=0))}
        metadata = {b"notes": json.dumps(notes).encode(), b"counts": base64.b64encode(counts.tobytes())}
        batch = pa.record_batch(columns, metadata=metadata)
        return cls(batch.replace_schema_metadata(metadata | {b"crc32": cls(batch)._check()}))

    @classmethod
    def open(cls, path: Path) -> "Shard":
        try:
            batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
            batch.validate(full=True)
            shard = cls(batch, path)
            is_sound = shard._check() == batch.schema.metadata[b"crc32"]
        except PermissionError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError):
            is_sound = False
        require(is_sound, _damaged(path))
        return shard

    def write(self, path: Path) -> None:
        with atomic(path) as temporary, pa.ipc.new_file(str(temporary), self.batch.schema) as file:
            file.write_batch(self.batch)

    def _check(self) -> bytes:
        metadata = self.batch.schema.metadata
        numbers = self._token_ends, self._spans, self._span_ends, self._checks, self.order
        texts = (" ".join(self.batch[name].to_pylist()).encode() for name in ("prompt", "prompt_ids", "digest"))
        parts: list[Any] = [metadata[b"notes"], metadata[b"counts"], *numbers, *texts]
        return str([zlib.crc32(part) for part in parts]).encode()

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, row: int) -> CorpusSample:
        ids = self._tokens[self._token_ends[row] : self._token_ends[row + 1]].copy()
        if zlib.crc32(ids.data) != self._checks[row]:
            raise JspecError(_damaged(self.path))
        bounds = self._spans[self._span_ends[row] : self._span_ends[row + 1]].tolist()
        return CorpusSample(ids, tuple(zip(bounds[::2], bounds[1::2], strict=True)), self.batch["prompt"][row].as_py())

    @property
    def order(self) -> np.ndarray:
        return self.batch["order"].to_numpy()

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._token_ends)

    @property
    def token_counts(self) -> np.ndarray:
        """[2, n]: the supervised ids, and how often each is supervised."""
        return np.frombuffer(base64.b64decode(self.batch.schema.metadata[b"counts"]), "<i8").reshape(2, -1)


def supervised_ids(samples: Sequence[CorpusSample]) -> np.ndarray:
    parts = [sample.token_ids[start:end] for sample in samples for start, end in sample.spans]
    return np.concatenate([np.zeros(0, np.int32), *parts])


def _values_and_ends(lists: pa.LargeListArray) -> tuple[np.ndarray, np.ndarray]:
    return lists.values.to_numpy(), lists.offsets.to_numpy()


def _damaged(path: Path | None) -> str:
    return (
        f"The shard {path} is damaged or cut off. Restore it from a copy, or delete it and its writer's later "
        "shards, and run `jspec corpus` again."
    )
