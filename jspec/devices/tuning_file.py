"""What `jspec tune` has found out about this device."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jspec.common.errors import JspecError, require
from jspec.common.sharding import from_first_host, spans_hosts
from jspec.storage.files import Format, cache_home, read_json, write_json
from jspec.storage.identity import digest
from pallas_kernels.back_ends import Kernel
from pallas_kernels.checks.tuning import Tuned
from pallas_kernels.tree_attention.blocks import Blocks, Problem, Tuning

FORMAT = Format(1)


def tuning_file() -> Path:
    """Another card or another JAX starts afresh."""
    return cache_home() / "tuning" / f"{digest([jax.devices()[0].device_kind, jax.__version__])}.json"


def read_tuning(mesh: Mesh | None = None) -> list[Tuned]:
    """If `mesh` spans several hosts, the first one's, since all must compile the same programs."""
    if not spans_hosts(mesh):
        return _own_tuning()
    try:
        own: dict[str, Any] = {"rows": [asdict(one) for one in _own_tuning()], "error": None}
    except JspecError as error:  # Raised at once, it would leave the other hosts waiting.
        own = {"rows": [], "error": str(error)}
    first = json.loads(from_first_host(json.dumps(own).encode()))
    require(first["error"] is None, f"On the first host: {first['error']}")
    return _entries(first["rows"])


def _own_tuning() -> list[Tuned]:
    if not (path := tuning_file()).exists():
        return []
    try:
        return _entries(read_json(path, FORMAT)["tuned"])
    except (JspecError, OSError, KeyError, TypeError) as error:
        raise JspecError(f"Cannot use the tuning in {path} ({error}). Delete it, and run `jspec tune`.") from None


def _entries(rows: list[dict[str, Any]]) -> list[Tuned]:
    return [Tuned(Problem(**row["problem"]), Blocks(**row["blocks"]), row["seconds"]) for row in rows]


def add_tuning(entry: Tuned) -> None:
    rows = [asdict(one) for one in read_tuning() if one.problem != entry.problem] + [asdict(entry)]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    write_json(tuning_file(), FORMAT.header(**about, tuned=rows))


def tuning_for(kernel: Kernel, mesh: Mesh | None = None) -> Tuning:
    return tuple((entry.problem, entry.blocks) for entry in read_tuning(mesh) if entry.problem.kernel == kernel)


def tuning_digest(tuning: Tuning) -> str | None:
    """A hash for the manifest, since blocks change the order of sums and so the rounding."""
    return digest(sorted(f"{problem} {blocks}" for problem, blocks in tuning)) if tuning else None
