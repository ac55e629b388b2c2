"""What `jspec tune` has found out about this device."""

from dataclasses import asdict
from pathlib import Path

import jax

from jspec.common.errors import JspecError
from jspec.storage.files import Format, cache_home, read_json, write_json
from jspec.storage.identity import digest
from pallas_kernels.back_ends import Kernel
from pallas_kernels.tree_attention.blocks import Blocks, Problem, Tuning
from pallas_kernels.tree_attention.tuning import Tuned

FORMAT = Format(1)


def tuning_file() -> Path:
    """Another card or another JAX starts afresh."""
    return cache_home() / "tuning" / f"{digest([jax.devices()[0].device_kind, jax.__version__])}.json"


def read_tuning() -> list[Tuned]:
    if not (path := tuning_file()).exists():
        return []
    try:
        rows = read_json(path, FORMAT)["tuned"]
        return [Tuned(Problem(**row["problem"]), Blocks(**row["blocks"]), row["seconds"]) for row in rows]
    except (JspecError, KeyError, TypeError) as error:
        raise JspecError(f"Cannot use the tuning in {path} ({error}). Delete it, and run `jspec tune`.") from None


def add_tuning(entry: Tuned) -> None:
    rows = [asdict(one) for one in read_tuning() if one.problem != entry.problem] + [asdict(entry)]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    write_json(tuning_file(), {"format_version": FORMAT.version, **about, "tuned": rows})


def tuning_for(kernel: Kernel) -> Tuning:
    return tuple((entry.problem, entry.blocks) for entry in read_tuning() if entry.problem.kernel == kernel)


def tuning_digest(tuning: Tuning) -> str | None:
    """A hash for the manifest, since blocks change the order of sums and so the rounding."""
    return digest(sorted(f"{problem} {blocks}" for problem, blocks in tuning)) if tuning else None
