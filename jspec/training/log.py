"""Training metrics: JSON Lines, TensorBoard if asked for, and a plot."""

from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError
from jspec.evaluation import plots
from jspec.storage.files import append_line, read_lines, write_lines

METRICS_FILE = "metrics.jsonl"


class Log:
    """Keeps nothing, which suits every host but the first."""

    def add(self, row: dict[str, Any]) -> None:
        pass

    def plot(self) -> None:
        pass

    def close(self) -> None:
        pass


class MetricsLog(Log):
    def __init__(self, folder: Path, resumed_at: int, tensorboard: bool):
        self._path = folder / METRICS_FILE
        self._writer = None
        # Steps after the checkpoint are about to be taken again.
        write_lines(self._path, [row for row in read_lines(self._path) if row["step"] <= resumed_at])
        if tensorboard:
            try:
                from tensorboardX import SummaryWriter
            except ImportError:
                raise JspecError(
                    "tensorboard needs the tensorboardX package. Install it, or leave the option out."
                ) from None
            self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_at + 1)

    def add(self, row: dict[str, Any]) -> None:
        append_line(self._path, row)
        if self._writer is not None:
            scalars = {key: value for key, value in row.items() if isinstance(value, float)}
            scalars |= {f"accuracy/{step}": value for step, value in enumerate(row["accuracy"])}
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, row["step"])

    def plot(self) -> None:
        if rows := list(read_lines(self._path)):
            plots.save(plots.learning_curve(rows), self._path.with_name("learning_curve.png"))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
