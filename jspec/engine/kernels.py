"""Which kernel runs, and what `jspec tune` has found out about this device."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, get_args

import jax

from jspec.errors import JspecError, require, unknown
from jspec.files import cache_home, digest, read_json, write_json
from jspec.models.model import Model
from pallas_kernels.dispatch import Kernel, unmet_need
from pallas_kernels.tree_attention.blocks import TUNED, Blocks, Problem
from pallas_kernels.tree_attention.tuning import Tuned

FORMAT_VERSION = 1
KernelName = Literal["auto", "xla", "pallas", "mosaic"]


def why_not(kernel: Kernel, target: Model) -> str | None:
    """What a kernel needs and lacks here. A CPU can interpret any of them."""
    capability = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
    generation = int(capability) if capability.isdigit() else 0
    if jax.default_backend() != "cpu":
        if kernel == "pallas" and generation < 8:
            return "an NVIDIA GPU from Ampere on"
        if kernel == "mosaic" and generation != 9:
            return "a Hopper GPU"
    return unmet_need(kernel, target.layer_config.head_size, target.dtype)


def resolve_kernel(kernel: KernelName, target: Model) -> Kernel:
    """Also puts this device's tuned blocks into use."""
    if kernel not in get_args(KernelName):
        raise unknown("kernel", kernel, get_args(KernelName))
    tuned = read_tuning()
    TUNED.update({entry.problem: entry.blocks for entry in tuned})
    if kernel != "auto":
        need = why_not(kernel, target)
        require(need is None, f"The kernel {kernel!r} needs {need}. Use the kernel 'auto'.")
        return kernel
    if jax.default_backend() == "cpu" or why_not("pallas", target):
        return "xla"
    wins = not why_not("mosaic", target) and mosaic_wins(tuned, target.layer_config.head_size)
    return "mosaic" if wins else "pallas"


def mosaic_wins(tuned: Sequence[Tuned], head_size: int) -> bool:
    """Whether Mosaic GPU was right wherever it was tried, and by geometric mean no slower than Triton."""
    seconds = {entry.problem: entry.seconds for entry in tuned if entry.problem.head_size == head_size}
    tried = [problem for problem in seconds if problem.kernel == "mosaic"]
    pairs = [(seconds[problem], seconds.get(replace(problem, kernel="pallas"))) for problem in tried]
    logs = [math.log(own / other) for own, other in pairs if own and other]
    return bool(logs) and all(own for own, _ in pairs) and sum(logs) <= 0


def tuning_file() -> Path:
    """Another card or another JAX starts afresh."""
    return cache_home() / "tuning" / f"{digest([jax.devices()[0].device_kind, jax.__version__])}.json"


def read_tuning() -> list[Tuned]:
    if not (path := tuning_file()).exists():
        return []
    try:
        rows = read_json(path, FORMAT_VERSION)["tuned"]
        return [Tuned(Problem(**row["problem"]), Blocks(**row["blocks"]), row["seconds"]) for row in rows]
    except (JspecError, KeyError, TypeError) as error:
        raise JspecError(f"Cannot use the tuning in {path} ({error}). Delete it, and run `jspec tune`.") from None


def add_tuning(entry: Tuned) -> None:
    rows = [asdict(one) for one in read_tuning() if one.problem != entry.problem] + [asdict(entry)]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    write_json(tuning_file(), {"format_version": FORMAT_VERSION, **about, "tuned": rows})


def tuned_blocks(kernel: Kernel) -> str | None:
    """A hash for the manifest, since blocks change the order of sums and so the rounding."""
    used = sorted(f"{problem} {blocks}" for problem, blocks in TUNED.items() if problem.kernel == kernel)
    return digest(used) if used else None


def platform_line(target: Model, kernel: Kernel) -> str:
    interpreted = kernel != "xla" and jax.default_backend() == "cpu"
    note = " (interpreted: there is no GPU, so this is slow)" if interpreted else ""
    mesh = "".join(f" x {size} {axis}" for axis, size in target.mesh.shape.items()) if target.mesh else ""
    return f"device {jax.devices()[0].device_kind}{mesh}, dtype {target.dtype.name}, kernel {kernel}{note}"
