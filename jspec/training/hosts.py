"""Training on several hosts, which run the same command and share the output folder."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jspec.common.errors import JspecError, require
from jspec.common.sharding import on_any_host
from jspec.storage.files import Format, locked
from jspec.storage.identity import claim


@dataclass(frozen=True)
class Hosts:
    coordinator: str | None = None
    """HOST:PORT of the first host, or 'auto' under Slurm or Open MPI."""
    count: int | None = None
    """How many processes take part."""
    index: int | None = None
    """This process's place among them, from 0."""

    def connect(self) -> None:
        if self.coordinator in (None, "auto"):
            require(self.count is None and self.index is None, "hosts.count and hosts.index go with a HOST:PORT.")
        else:
            require(
                self.count and self.index in range(self.count),
                "hosts.coordinator needs hosts.count, and a hosts.index from 0 that is below it.",
            )
        if self.coordinator is not None:
            address = None if self.coordinator == "auto" else self.coordinator
            try:
                # Training saves a checkpoint on SIGTERM itself, so JAX must leave the signal alone.
                jax.config.update("jax_enable_preemption_service", False)
                # Given an address, JAX would still look for Slurm, and then keep one GPU for each process.
                detection = None if address is None else "deactivate"
                jax.distributed.initialize(address, self.count, self.index, cluster_detection_method=detection)
            except (ValueError, RuntimeError) as error:
                raise JspecError(f"Cannot connect the hosts: {error}") from None


def is_first_host() -> bool:
    """The first host writes every file but the checkpoints."""
    return jax.process_index() == 0


@contextlib.contextmanager
def claimed(path: Path, kind: Format, settings: dict[str, Any]) -> Iterator[None]:
    """The first host locks and claims the folder of `path`. If it cannot, every host stops."""
    with contextlib.ExitStack() as stack:
        try:
            if is_first_host():
                stack.enter_context(locked(path.parent))
                claim(path, kind, settings)
        except (JspecError, OSError):
            on_any_host(True)
            raise
        require(not on_any_host(False), f"The first host cannot use {path.parent}, and says why.")
        require(not on_any_host(not path.exists()), f"Every host must see the same folder {path.parent}.")
        yield
