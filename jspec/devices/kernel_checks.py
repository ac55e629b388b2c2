"""Check a back end once on each card, and remember what is a fact about the kernel and the driver."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax
from jax.extend.backend import get_backend

import pallas_kernels
from jspec.common.console import say
from jspec.common.errors import JspecError
from jspec.common.versions import version_of
from jspec.decode import GPU_OPTIONS
from jspec.devices.driver import driver_version
from jspec.devices.head_shapes import head_shapes
from jspec.models.target import Target
from jspec.storage.files import Format, cache_home, locked, read_json, write_json
from jspec.storage.identity import digest
from pallas_kernels.back_ends import Kernel
from pallas_kernels.checks.isolated_check import check_in_subprocess
from pallas_kernels.checks.self_check import check
from pallas_kernels.checks.verdicts import Inconclusive, NoRoom

FORMAT = Format(1)
_MOST_CARDS = 2  # Enough to show that a kernel loads on a card other than the first.
_in_this_process: dict[Path, str | None] = {}  # Also holds what may not be stored, so that no check runs twice.


def remembered_check(
    kernel: Kernel, target: Target, training: bool = False, drafter: Any = None, again: bool = False
) -> str | None:
    """Why a back end cannot be trusted with this target and drafter on this card, or None if it can."""
    shapes = {one._replace(heads=one.heads // one.kv_heads, kv_heads=1) for one in head_shapes(target, drafter)}
    cards = (target.mesh.local_devices if target.mesh else jax.local_devices()[:1])[:_MOST_CARDS]
    problem: dict[str, Any] = {
        "kernel": kernel,
        "shapes": sorted(map(list, shapes)),
        "dtype": target.dtype.name,
        "training": training,
        "options": {} if training else GPU_OPTIONS["unrolled"],
    }
    about = problem | _software_and_cards(cards)
    path = cache_home() / "kernel-checks" / f"{digest(about)}.json"
    if again or path not in _in_this_process:
        with locked(path.parent, wait=True):
            _in_this_process[path] = _stored_or_new(path, about, problem, cards, again)
    return _in_this_process[path]


def _stored_or_new(path: Path, about: dict[str, Any], problem: dict[str, Any], cards: Any, again: bool) -> str | None:
    if not again:
        with contextlib.suppress(JspecError, KeyError):  # Not checked yet, or damaged.
            return read_json(path, FORMAT)["failure"]
    say(f"Checking the kernel {problem['kernel']!r} against the reference on this device.")
    try:
        failure = _check(problem, cards)
    except Inconclusive as doubt:
        return f"its check could not be completed ({doubt})"
    if about["driver"]:  # Otherwise a new driver would go unnoticed.
        write_json(path, FORMAT.header(**about, failure=failure))
    return failure


def _check(problem: dict[str, Any], cards: Any) -> str | None:
    try:
        ids = [card.local_hardware_id for card in cards]
        return check_in_subprocess(problem | {"platform": cards[0].platform}, ids)
    except NoRoom as reason:  # As on a cluster whose cards take one process each.
        say(f"The card has no room for a second process ({reason}), so the check runs in this one.")
        return check(**problem, devices=cards)


def _software_and_cards(cards: Any) -> dict[str, Any]:
    """A change to any of these calls for a new check."""
    sources = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
    return {
        "cards": [card.device_kind for card in cards],
        "driver": driver_version(),
        "platform": get_backend().platform_version,
        "jax": [jax.__version__, version_of("jaxlib")],
        "flags": os.environ.get("XLA_FLAGS"),
        "source": digest([source.read_bytes().hex() for source in sources]),
    }
