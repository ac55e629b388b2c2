"""Follow the scripts of an export, with the engines that `install` made. experiments/engines.py uses this too."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import requests

from tests.engines.install import llama_folder, python_folder


class Crashed(Exception):
    """A signal killed the server. The message is the end of its log."""


def is_installed(engine):
    needed = [python_folder(), *([llama_folder()] if engine == "llama.cpp" else [])]
    return all((folder / "ready").exists() for folder in needed)


def environment(**more):
    programs = [
        python_folder() / "bin",
        Path(sys.executable).parent,
        llama_folder() / "bin",
        llama_folder() / "source",
        os.environ["PATH"],
    ]
    # llama-server's threads wait for one another by spinning, which is a hundred times slower on a busy machine.
    return os.environ | {"PATH": os.pathsep.join(map(str, programs)), "LLAMA_ARG_THREADS": "1"} | more


def convert(export):
    done = subprocess.run(["sh", export / "convert.sh"], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@contextlib.contextmanager
def serving(export, *arguments, patience=300):
    """Yields the port of the server, once it is ready."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log, deadline = Path(export, "server.log"), time.monotonic() + patience
    with log.open("w") as output:
        command = ["sh", export / "serve.sh", *arguments]
        server = subprocess.Popen(command, env=environment(PORT=str(port)), stdout=output, stderr=output)
    try:
        while not _is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-3000:]
            time.sleep(0.2)
        yield port
    except requests.ConnectionError as error:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if server.wait(10) < 0:
                raise Crashed(log.read_text(errors="replace")[-3000:]) from error
        raise
    finally:
        server.kill()
        server.wait()


def _is_ready(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/v1/models", timeout=10).ok
    except requests.RequestException:
        return False
