"""Run the self-check in a process of its own, which a faulty kernel may hang or crash without harm to the caller."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pallas_kernels.checks.verdicts import Inconclusive, NoRoom, doubt_in

TIME_LIMIT = 300  # Seconds for the whole check. It is mostly compiling, so running out says nothing about the kernel.
HANG_SECONDS = 60  # For a compiled case, which should take milliseconds.
COMMAND = (sys.executable, "-P", "-m", "pallas_kernels.checks.isolated_check")
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)  # As opposed to signals from outside.
_MARK = "self-check: "  # Compilers print to standard output too.


def check_in_subprocess(problem: Mapping[str, Any], cards: Sequence[int]) -> str | None:
    """`self_check.check(**problem)` on the cards with these hardware ids. A hang or a crash is a fault too."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*sys.path, str(Path(__file__).parents[2])]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The caller may hold most of the card's memory.
    }
    command = [*COMMAND, json.dumps(problem), ",".join(map(str, cards))]
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        raise Inconclusive(f"it took more than {TIME_LIMIT} s") from None
    reports = [line.partition(_MARK)[2] for line in done.stdout.splitlines() if _MARK in line]
    kind, detail = json.loads(reports[-1]) if reports else ("starting", None)
    if kind == "verdict":
        return detail
    if kind in ("no room", "inconclusive"):
        raise (NoRoom if kind == "no room" else Inconclusive)(detail)
    if doubt := doubt_in("\n".join(done.stderr.splitlines()[-40:])):
        # The kernel may still be what crashed, so the caller must not be invited to run it.
        raise Inconclusive(str(doubt)) if kind == "trying" else doubt
    if kind == "trying" and -done.returncode in _CRASHES:
        return f"its {detail} crashed the process ({signal.Signals(-done.returncode).name})"
    ending = signal.strsignal(-done.returncode) if done.returncode < 0 else done.stderr.strip()[-200:]
    raise Inconclusive(f"its process ended early: {ending}")


def _report(kind: str, detail: str | None = None) -> None:
    print(_MARK + json.dumps([kind, detail]), flush=True)


def _finish(kind: str, detail: str | None) -> NoReturn:
    _report(kind, detail)
    os._exit(0)  # An orderly exit would wait for a kernel that hangs.


@contextlib.contextmanager
def watched(name: str, is_running: bool) -> Iterator[None]:
    """Tell the caller which case is to blame for a crash. While it `is_running`, end the process if it hangs."""
    done = threading.Event()

    def watch() -> None:
        # Counted in steps, so that time for which the process was suspended counts as one.
        if not any(done.wait(HANG_SECONDS / 20) for _ in range(20)):
            _finish("verdict", f"its {name} hung for {HANG_SECONDS} s")

    _report("trying", name)
    if is_running:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    _report("between cases")  # Not after an error, since a CUDA fault can abort the process as it cleans up.


def _main(problem: str, cards: str) -> NoReturn:
    import jax

    from pallas_kernels.checks.self_check import check

    jax.config.update("jax_cuda_visible_devices", cards)
    jax.config.update("jax_enable_compilation_cache", False)  # What is remembered must be about today's compiler.
    arguments = json.loads(problem)
    try:
        devices = jax.local_devices(backend=arguments.pop("platform"))[: len(cards.split(","))]
    except RuntimeError as error:  # The card is full, or in exclusive mode.
        _finish("no room", str(error)[:200])
    try:
        _finish("verdict", check(**arguments, devices=devices, watched=watched))
    except Inconclusive as doubt:
        _finish("no room" if isinstance(doubt, NoRoom) else "inconclusive", str(doubt))


if __name__ == "__main__":
    _main(*sys.argv[1:])
