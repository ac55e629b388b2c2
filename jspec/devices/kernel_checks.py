"""Check a back end once on each card, and remember the result."""

from pathlib import Path
from typing import Any

import jax
from jax.extend.backend import get_backend

import pallas_kernels
from jspec.common.console import say
from jspec.common.errors import JspecError
from jspec.models.model import Model
from jspec.storage.files import Format, cache_home, locked, read_json, write_json
from jspec.storage.identity import digest
from pallas_kernels.back_ends import Kernel
from pallas_kernels.self_check import check

FORMAT = Format(1)
_CRASHED = "the process died while checking it"


def remembered_check(kernel: Kernel, target: Model, training: bool = False, again: bool = False) -> str | None:
    """Why a back end cannot be trusted with this target on this card, or None if it can."""
    layer = target.layer_config
    problem: dict[str, Any] = {
        "kernel": kernel,
        "group": layer.heads // layer.kv_heads,
        "head_size": layer.head_size,
        "dtype": target.dtype.name,
        "training": training,
    }
    about = problem | _software_and_card()
    path = cache_home() / "kernel-checks" / f"{digest(about)}.json"

    def remember(failure: str | None) -> str | None:
        write_json(path, {"format_version": FORMAT.version, **about, "failure": failure})
        return failure

    with locked(path.parent, wait=True):
        try:
            if not again:
                return read_json(path, FORMAT)["failure"]
        except (JspecError, KeyError):  # Not checked yet, or damaged.
            pass
        say(f"Checking the kernel {kernel!r} against the reference on this device.")
        remember(_CRASHED)  # A faulty kernel can abort the process. The next one then knows not to use it.
        try:
            return remember(check(**problem))
        except BaseException:
            path.unlink()
            raise


def _software_and_card() -> dict[str, str]:
    """A change to any of these calls for a new check."""
    sources = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
    return {
        "device": jax.local_devices()[0].device_kind,
        "platform": get_backend().platform_version,
        "jax": jax.__version__,
        "source": digest([source.read_bytes().hex() for source in sources]),
    }
