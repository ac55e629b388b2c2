from collections.abc import Sequence

from jspec.common.console import printable
from jspec.workflows.doctor import FAILED, DoctorOptions, examine


def main(arguments: Sequence[str]) -> int:
    failed = False
    for name, finding in examine(_options(arguments)):
        print(printable(f"{name + ':':<28}{finding}"), flush=True)
        failed |= finding.startswith(FAILED)
    return int(failed)


def _options(arguments: Sequence[str]) -> DoctorOptions:
    if not arguments:  # This needs no tyro, which a machine that nothing can be installed on may lack.
        return DoctorOptions()
    from jspec.cli.parsing import parse

    return parse(DoctorOptions, "doctor", arguments)
