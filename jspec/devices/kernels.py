"""Which back end runs on this device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import jax

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.common.sharding import on_any_host, spans_hosts
from jspec.core.protocols import Drafter
from jspec.devices.head_shapes import head_shapes
from jspec.devices.kernel_checks import remembered_check
from jspec.devices.tuning_file import read_tuning
from jspec.models.target import Target
from pallas_kernels import native
from pallas_kernels.back_ends import GPU_KERNELS, Kernel, unmet_need
from pallas_kernels.checks.tuning import Tuned

KernelName = Literal["auto", "xla", "native", "pallas", "mosaic"]


def card_generation() -> int | None:
    """NVIDIA's major compute capability: 0 on any other accelerator, and None on a CPU."""
    if jax.default_backend() == "cpu":
        return None
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(capability) if capability.isdigit() else 0


def why_not(kernel: Kernel, target: Target, drafter: Drafter | None = None) -> str | None:
    """What a kernel needs and lacks here. A CPU can interpret any of them."""
    if target.layer_config is None:
        return None if kernel == "xla" else "a target that is built from jspec's layers"
    needs = (unmet_need(kernel, one.key_size, target.dtype, card_generation()) for one in head_shapes(target, drafter))
    return next(filter(None, needs), None)


def resolve_kernel(
    kernel: KernelName, target: Target, training: bool = False, drafter: Drafter | None = None
) -> Kernel:
    """A named kernel, if it can run here. "auto" is the first back end that can, and that passes its check.

    If the target spans several hosts, all of them must call this, and all get the same one.
    """

    def anywhere(obstacle: str | None, elsewhere: str) -> str | None:
        return obstacle or elsewhere if spans_hosts(target.mesh) and on_any_host(bool(obstacle)) else obstacle

    def need_of(name: Kernel) -> str | None:
        return anywhere(why_not(name, target, drafter), "a card or a JAX that another host lacks")

    if kernel not in get_args(KernelName):
        raise unknown("kernel", kernel, get_args(KernelName))
    if kernel != "auto":
        need = need_of(kernel)
        require(need is None, f"The kernel {kernel!r} needs {need}. Use the kernel 'auto'.")
        return kernel
    if target.layer_config is None:
        return "xla"
    if card_generation() is None:
        if need := native.missing():
            warn(f"XLA runs in place of the faster C++ back end, which needs {need}.", once=True)
        return "xla" if need_of("native") else "native"
    candidates = [name for name in GPU_KERNELS if not need_of(name)]
    if "pallas" in candidates and not training:
        tuned = read_tuning(target.mesh)
        if any(mosaic_lost(tuned, shape.key_size) for shape in head_shapes(target, drafter)):
            candidates.sort(key=lambda name: name != "pallas")
    for name in candidates:
        failure = anywhere(
            remembered_check(name, target, training, drafter), "it did not pass its check on another host"
        )
        if failure is None:
            return name
        warn(f"The kernel {name!r} is not used, since {failure}. `jspec doctor` checks it again.", once=True)
    return "xla"


def mosaic_lost(tuned: Sequence[Tuned], head_size: int) -> bool:
    """Whether `jspec tune` found Mosaic GPU wrong on some shape, or by geometric mean slower than Triton."""
    seconds = {entry.problem: entry.seconds for entry in tuned if entry.problem.head_size == head_size}
    tried = [problem for problem in seconds if problem.kernel == "mosaic"]
    pairs = [(seconds[problem], seconds.get(replace(problem, kernel="pallas"))) for problem in tried]
    return not all(own for own, _ in pairs) or sum(math.log(own / other) for own, other in pairs if own and other) > 0


def platform_line(target: Target, kernel: Kernel) -> str:
    interpreted = kernel in GPU_KERNELS and jax.default_backend() == "cpu"
    note = " (interpreted: there is no GPU, so this is slow)" if interpreted else ""
    mesh = "".join(f" x {size} {axis}" for axis, size in target.mesh.shape.items()) if target.mesh else ""
    return f"device {jax.devices()[0].device_kind}{mesh}, dtype {target.dtype.name}, kernel {kernel}{note}"
