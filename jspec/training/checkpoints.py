"""Training checkpoints. orbax renames a finished one into place, so a half-written one is never read."""

import contextlib
import itertools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jspec.common.console import warn
from jspec.common.sharding import on_any_host
from jspec.storage.files import WriteError, require_space, writing
from jspec.storage.migrations.training import join_checkpoint_parts
from jspec.training.hosts import is_first_host
from jspec.training.step import Learned

FOLDER = "checkpoints"
_LATE_CALLBACK = "Event loop is closed"


class Checkpoints:
    def __init__(self, folder: Path):
        import orbax.checkpoint as ocp  # Slow to import, and only training needs it.

        self._folder, self._args = folder, ocp.args
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        path = folder.resolve()
        if re.search(r"[\[\]*?]", str(path)):  # orbax would take these for a pattern, and not find its own files.
            path.mkdir(exist_ok=True)
            join_checkpoint_parts(path)
            self._links = tempfile.TemporaryDirectory(prefix="jspec-")
            (path := Path(self._links.name, folder.name)).symlink_to(folder.resolve())
        self._open = lambda: ocp.CheckpointManager(path, options=options)
        with writing(folder, "Nothing in it was changed"):
            self._manager = self._open()

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, learned: Learned) -> None:
        if step == self.latest:
            return
        leaves = jax.tree.leaves(learned)
        way_out = (
            f"The last good checkpoint (step {self.latest or 0}) is intact. Free some space and run the command again."
        )
        require_space(self._folder, sum(leaf.nbytes for leaf in leaves), "A checkpoint", way_out)
        try:
            with _without_tracebacks():
                self._manager.save(step, args=self._args.StandardSave({"leaves": leaves}), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            code = re.search(r"(?:os_error_code='|Errno )(\d+)", str(error))
            cause = os.strerror(int(code[1])) if code else str(error)[:200]
            raise WriteError(f"Cannot write a checkpoint in {self._folder}: {cause}. {way_out}") from None

    def restore(self, like: Learned) -> tuple[int, Learned]:
        """The latest sound step and its state, laid out on the devices as `like` is. With none, 0 and `like`."""
        leaves, structure = jax.tree.flatten(like)
        wanted = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves]
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                with _without_tracebacks():
                    restored = self._manager.restore(step, args=self._args.StandardRestore({"leaves": wanted}))
                return step, jax.tree.unflatten(structure, restored["leaves"])
            except Exception as error:  # orbax and TensorStore raise many types, and bare ones too.
                if "out of memory" in str(error).lower() or isinstance(error, MemoryError | PermissionError):
                    raise
                self._set_aside(step, error)
        return 0, like

    def _set_aside(self, step: int, error: Exception) -> None:
        """It is kept, in case it is this process that is at fault."""
        names = (f"damaged-checkpoint-{step}" + f"-{count}" * (count > 1) for count in itertools.count(1))
        aside = next(path for path in map(self._folder.with_name, names) if not path.exists())
        cause = " ".join(str(error).split())[:120]
        warn(
            f"The checkpoint of step {step} cannot be read ({cause}). "
            f"It is moved to {aside}, and the one before is used, if there is one."
        )
        on_any_host(0)
        if is_first_host():
            (self._folder / str(step)).rename(aside)
        on_any_host(0)
        self._manager = self._open()


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """When a save or a restore fails, each of its arrays would print a traceback, which hides the cause."""
    earlier_hook, earlier_level = sys.unraisablehook, logging.root.manager.disable

    def hook(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)  # That of a coroutine which was abandoned.
        if not ("orbax" in Path(code.co_filename).parts if code else str(unraisable.exc_value) == _LATE_CALLBACK):
            earlier_hook(unraisable)

    sys.unraisablehook = hook
    logging.disable(logging.ERROR)
    try:
        yield
        sys.unraisablehook = earlier_hook  # After a failure it stays, since other arrays are still under way.
    finally:
        logging.disable(earlier_level)
