"""Training checkpoints. orbax renames a finished one into place, so a half-written one is never read."""

from pathlib import Path

import jax

from jspec.errors import JspecError
from jspec.files import require_space
from jspec.training.step import Learned


class Checkpoints:
    def __init__(self, folder: Path):
        import orbax.checkpoint as ocp  # Slow to import, and only training needs it.

        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._folder, self._args = folder, ocp.args
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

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
        """The latest step and its state, laid out on the devices as `like` is. With none, 0 and `like`."""
        if self.latest is None:
            return 0, like
        leaves, structure = jax.tree.flatten(like)
        wanted = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves]
        restored = self._manager.restore(self.latest, args=self._args.StandardRestore({"leaves": wanted}))
        return self.latest, jax.tree.unflatten(structure, restored["leaves"])
