"""Check and time the kernels and whole rounds on a GPU, with random weights and no network.

The most valuable rows come first. Each is saved as it ends, and the same command goes on with those that are left. It
exits with 1 if a row of jspec's own has failed.
"""

import argparse
import signal
import sys
from pathlib import Path

if not __package__:  # Run as a file, in a checkout that may not be installed.
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from experiments.gpu.script.supervisor import Options, supervise
from jspec.common.console import say
from jspec.common.errors import JspecError


def parse() -> Options:
    parser = argparse.ArgumentParser(description=__doc__)  # Not tyro, which a GPU machine may lack.
    add = parser.add_argument
    add("--out", type=Path, default=Options.out, help="the folder for results, a file for each card (%(default)s)")
    add("--seconds", type=float, default=Options.seconds, help="stop after this long, in mid-row too (%(default)s)")
    add("--row-seconds", type=float, default=Options.row_seconds, help="fail a row that takes longer (%(default)s)")
    add("--only", nargs="+", action="append", default=[], metavar="WORD", help="rows with all these words; repeatable")
    add("--retry", action="store_true", help="measure again the rows that failed or were skipped")
    add("--rehearse", action="store_true", help="use tiny sizes, which a CPU can run")
    return Options(**vars(parser.parse_args()))


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the worker is stopped too, and frees the card.
    try:
        return supervise(parse())
    except JspecError as error:
        say(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        say("Interrupted. The finished rows are saved, and the same command goes on from there.")
        return 130


if __name__ == "__main__":
    sys.exit(main())
