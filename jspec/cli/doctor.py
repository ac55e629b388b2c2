from collections.abc import Sequence

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.workflows.doctor import FAILED, DoctorOptions, examine


def main(arguments: Sequence[str]) -> int:
    failed = False
    for name, finding in examine(parse(DoctorOptions, "doctor", arguments)):
        print(printable(f"{name + ':':<28}{finding}"), flush=True)
        failed |= finding.startswith(FAILED)
    return int(failed)
