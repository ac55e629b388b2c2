"""A process that measures one row at a time. A row can hang or kill it, and the next row gets a new one."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
import traceback

import psutil

from jspec.common.errors import JspecError


class WorkerDied(Exception):
    pass


class Worker:
    """`load(*arguments)` runs in the process. It returns a description of the machine, and a function for each row."""

    def __init__(self, load, *arguments):
        self._load, self._arguments, self._process = load, arguments, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def is_running(self):
        return self._process is not None

    def start(self, deadline):
        """Returns the machine, and the names of the rows in order."""
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end, self._load, self._arguments))
        process.start()
        self._process = process
        far_end.close()
        try:
            answer = self._receive(deadline)
        except WorkerDied as death:
            raise JspecError(f"The script cannot start, since {death}. Its last words are above.") from None
        if isinstance(answer, JspecError):
            raise answer
        return answer

    def measure(self, names, deadline):
        self._pipe.send(names)
        figures, can_go_on = self._receive(deadline)
        if not can_go_on:
            self.stop()
        return figures

    def _receive(self, deadline):
        if not self._pipe.poll(max(0, deadline - time.monotonic())):
            self.stop()
            raise TimeoutError
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            status = self._process.exitcode
            self.stop()
            raise WorkerDied(f"its process died with the status {status}") from None

    def stop(self):
        """With the compilers and checks that it has started, which may hold the card too."""
        if self._process is None:
            return
        children = psutil.Process(self._process.pid).children(recursive=True) if self._process.is_alive() else []
        self._process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._process.join()
        self._process = None


def _serve(pipe, load, arguments):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle, and is no row's failure.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects, and little garbage.
    try:
        machine, rows = load(*arguments)
    except JspecError as error:
        return pipe.send(error)
    pipe.send((machine, list(rows)))
    with contextlib.suppress(EOFError, ConnectionError):  # The supervisor has gone.
        while True:
            pipe.send(_attempt(rows[pipe.recv()]))


def _attempt(measure):
    """The row's figures, and whether this process can measure another."""
    try:
        return measure(), True
    except Exception as error:  # A peer may refuse a shape, and time on a GPU is too dear to stop for that.
        traceback.print_exc()
        return {"failed": f"{type(error).__name__}: {error}"[:500]}, _device_works()


def _device_works():
    """After a CUDA fault, every later launch in the process fails too."""
    import jax.numpy as jnp

    try:
        return bool(jnp.ones(()) + 1)
    except Exception:
        return False
