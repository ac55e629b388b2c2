"""Training metrics: JSON Lines and a plot, and if asked for, TensorBoard, Weights & Biases and a callback."""

import importlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError
from jspec.evaluation import plots
from jspec.storage.files import append_line, read_lines, write_lines, write_text
from jspec.storage.identity import options_of
from jspec.training.config import TrainConfig

METRICS_FILE = "metrics.jsonl"
Metrics = dict[str, Any]


def rows_until(folder: Path, step: int) -> list[Metrics]:
    """What was logged up to the checkpoint of `step`. Later steps are about to be taken again."""
    return [row for row in read_lines(folder / METRICS_FILE) if row["step"] <= step] if step else []


def check_loggers(config: TrainConfig) -> None:
    for option, package in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        try:
            if getattr(config, option):
                importlib.import_module(package)
        except ImportError:
            raise JspecError(f"{option} needs the {package} package. Install it, or leave the option out.") from None


class Log:
    """Keeps nothing, which suits every host but the first."""

    def add(self, row: Metrics) -> None:
        pass

    def plot(self) -> None:
        pass

    def close(self) -> None:
        pass


class MetricsLog(Log):
    def __init__(self, folder: Path, resumed_at: int, config: TrainConfig, callback: Callable[[Metrics], None] | None):
        self._path, self._callback = folder / METRICS_FILE, callback
        self._tensorboard: Any = None
        self._wandb: Any = None
        write_lines(self._path, rows_until(folder, resumed_at))
        if config.tensorboard:
            from tensorboardX import SummaryWriter

            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_at and resumed_at + 1)
        if config.wandb:
            import wandb

            if not (id_file := folder / ".wandb_id").exists():  # A resumed run goes on in the same charts.
                write_text(id_file, uuid.uuid4().hex)
            settings = dict(options_of(config))
            self._wandb = wandb.init(
                project=config.wandb,
                name=folder.name,
                id=id_file.read_text(),
                resume="allow",
                config=settings,
                dir=folder,
            )

    def add(self, row: Metrics) -> None:
        append_line(self._path, row)
        scalars = {key: value for key, value in row.items() if isinstance(value, float)}
        scalars |= {f"accuracy/{step}": value for step, value in enumerate(row["accuracy"])}
        if self._tensorboard is not None:
            for name, value in scalars.items():
                self._tensorboard.add_scalar(name, value, row["step"])
        if self._wandb is not None:
            self._wandb.log(scalars, step=row["step"])
        if self._callback is not None:
            self._callback(row)

    def plot(self) -> None:
        if rows := list(read_lines(self._path)):
            plots.save(plots.learning_curve(rows), self._path.with_name("learning_curve.png"))

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
        if self._wandb is not None:
            self._wandb.finish()
