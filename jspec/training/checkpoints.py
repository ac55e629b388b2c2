"""Training checkpoints. orbax renames a finished one into place, so a half-written one is never read."""

import re
import shutil
import tempfile
from pathlib import Path

import jax

from jspec.common.console import warn
from jspec.common.errors import JspecError
from jspec.common.sharding import on_any_host
from jspec.storage.files import require_space
from jspec.training.hosts import is_first_host
from jspec.training.step import Learned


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
            _join_parts(path)
            self._links = tempfile.TemporaryDirectory(prefix="jspec-")
            (path := Path(self._links.name, folder.name)).symlink_to(folder.resolve())
        self._open = lambda: ocp.CheckpointManager(path, options=options)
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
            self._manager.save(step, args=self._args.StandardSave({"leaves": leaves}), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise JspecError(f"Cannot write a checkpoint in {self._folder}: {str(error)[:200]}. {way_out}") from None

    def restore(self, like: Learned) -> tuple[int, Learned]:
        """The latest sound step and its state, laid out on the devices as `like` is. With none, 0 and `like`."""
        leaves, structure = jax.tree.flatten(like)
        wanted = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves]
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                restored = self._manager.restore(step, args=self._args.StandardRestore({"leaves": wanted}))
                return step, jax.tree.unflatten(structure, restored["leaves"])
            except Exception as error:  # orbax and TensorStore raise many types, and bare ones too.
                if "out of memory" in str(error).lower() or isinstance(error, MemoryError | PermissionError):
                    raise
                self._set_aside(step, error)
        return 0, like

    def _set_aside(self, step: int, error: Exception) -> None:
        """It is kept, in case it is this process that is at fault."""
        aside = self._folder.with_name(f"damaged-checkpoint-{step}")
        cause = " ".join(str(error).split())[:120]
        warn(
            f"The checkpoint of step {step} cannot be read ({cause}). "
            f"It is moved to {aside}, and the one before is used, if there is one."
        )
        on_any_host(0)
        if is_first_host():
            shutil.rmtree(aside, ignore_errors=True)
            (self._folder / str(step)).rename(aside)
        on_any_host(0)
        self._manager = self._open()


def _join_parts(folder: Path) -> None:
    """Under such a path the first release left each checkpoint's one part where orbax does not look for it."""
    for part in folder.glob("*/default/ocdbt.process_0"):
        if not (part.parent / "manifest.ocdbt").exists() and not part.with_name("ocdbt.process_1").exists():
            shutil.copytree(part, part.parent, dirs_exist_ok=True, copy_function=shutil.copyfile)
