from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.errors import require
from jspec.common.options import group
from jspec.devices.kernels import platform_line, resolve_kernel
from jspec.devices.tuning_file import tuning_file
from jspec.workflows.options import TargetOptions
from jspec.workflows.tune import TuneOptions, tune_kernels


@dataclass(frozen=True)
class Tune:
    """Check and time both GPU back ends for a target, and keep the fastest block sizes for later runs."""

    model: TargetOptions = group(TargetOptions, "target", "dtype", "data_parallel", "tensor_parallel", "rope_scaling")
    shapes: TuneOptions = group(TuneOptions)


def main(arguments: Sequence[str]) -> int:
    command = parse(Tune, "tune", arguments)
    require(jax.default_backend() != "cpu", "Tuning is for the GPU kernels, and JAX sees no GPU.")
    target, failed = command.model.load_target(), False
    say(platform_line(target, resolve_kernel("auto", target)))
    for found in tune_kernels(target, command.shapes):
        failed |= found.seconds is None
        outcome = "FAILED" if found.seconds is None else f"{found.seconds * 1e6:.1f} microseconds"
        print(f"{found.problem}: {found.blocks}, {outcome}", flush=True)
    print(f"Saved in {tuning_file()}. The kernel 'auto' is now {resolve_kernel('auto', target)!r} for this target.")
    return int(failed)
