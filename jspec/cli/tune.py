from collections.abc import Sequence

import jax

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.errors import require
from jspec.devices.kernels import platform_line, resolve_kernel
from jspec.devices.tuning_file import tuning_file
from jspec.workflows.tune import TuneOptions, tune_kernels


def main(arguments: Sequence[str]) -> int:
    options = parse(TuneOptions, "tune", arguments)
    require(jax.default_backend() != "cpu", "Tuning is for the GPU kernels, and JAX sees no GPU.")
    target, failed = options.load_target(), False
    say(platform_line(target, resolve_kernel("auto", target)))
    for found in tune_kernels(target, options):
        failed |= found.seconds is None
        outcome = "FAILED" if found.seconds is None else f"{found.seconds * 1e6:.1f} microseconds"
        print(f"{found.problem}: {found.blocks}, {outcome}", flush=True)
    print(f"Saved in {tuning_file()}. The kernel 'auto' is now {resolve_kernel('auto', target)!r} for this target.")
    return int(failed)
