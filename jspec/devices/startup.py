"""Give each of a host's processes GPUs of its own, before JAX starts and takes the memory of all that it sees."""

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax

from jspec.common.console import say
from jspec.common.errors import require
from jspec.devices.driver import ask_each_gpu
from jspec.storage.identity import digest

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@contextlib.contextmanager
def own_gpus(count: int) -> Iterator[None]:
    """Show JAX only `count` GPUs, which no other such block on this host holds. With no more in sight, do nothing."""
    visible = _visible_gpus()
    with contextlib.ExitStack() as locks:
        if len(visible) > count >= 1:
            # A home folder may be shared between hosts, and the temporary folder is not.
            folder = Path(tempfile.gettempdir()) / f"jspec-gpus-{os.getuid()}"
            folder.mkdir(mode=0o700, exist_ok=True)
            taken: list[str] = []
            # In turn, or two processes that start together could each get a part of what they need.
            with filelock.FileLock(folder / "choosing"):
                for name, uuid in visible.items():
                    if len(taken) < count:
                        with contextlib.suppress(filelock.Timeout):
                            locks.enter_context(filelock.FileLock(folder / digest(uuid), timeout=0))
                            taken.append(name)
            require(
                len(taken) == count,
                f"This part needs {count} of this host's {len(visible)} GPUs, but other parts leave {len(taken)}. "
                f"Start it when one has ended, or name its GPUs in {_VISIBLE}.",
            )
            os.environ[_VISIBLE] = ",".join(taken)
            say(f"This part runs with {_VISIBLE}={os.environ[_VISIBLE]}.")
        yield


def _visible_gpus() -> dict[str, str]:
    """The UUID of each GPU that JAX would use, under its name in CUDA_VISIBLE_DEVICES."""
    jax_uses_gpus = jax.config.values["jax_platforms"] != "cpu" and importlib.util.find_spec("jax_plugins")
    if not (jax_uses_gpus and (uuids := ask_each_gpu("uuid"))):
        return {}
    by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
    names = os.environ[_VISIBLE].replace(",", " ").split() if _VISIBLE in os.environ else uuids
    return {name: by_index.get(name, name) for name in names}
