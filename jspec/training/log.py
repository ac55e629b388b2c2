"""Training metrics: JSON Lines and a plot, and if asked for, TensorBoard, Weights & Biases and a callback."""

import contextlib
import importlib
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.evaluation import plots
from jspec.storage.files import append_line, read_lines, write_lines, write_text, writing
from jspec.storage.identity import options_of, without
from jspec.training.config import TrainConfig
from jspec.training.hosts import is_first_host

METRICS_FILE = "metrics.jsonl"
Metrics = dict[str, Any]


def rows_until(folder: Path, step: int) -> list[Metrics]:
    """What was logged up to the checkpoint of `step`. Later steps are about to be taken again."""
    return [row for row in read_lines(folder / METRICS_FILE) if row["step"] <= step] if step else []


def check_loggers(config: TrainConfig) -> None:
    """Refuse what would fail later: a missing package, and a project's name or a key that W&B does not take."""
    for option, package in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        try:
            if getattr(config, option):
                importlib.import_module(package)
        except ImportError:
            raise JspecError(f"{option} needs the {package} package. Install it, or leave the option out.") from None
    if config.wandb:
        with _using_wandb() as wandb:
            wandb.Settings(**_wandb_project(config.wandb))
            if is_first_host():
                wandb.login(verify=True)


def _wandb_project(name: str) -> dict[str, str]:
    parts = name.split("/")
    require(len(parts) <= 2 and all(parts), f"wandb must be PROJECT or ENTITY/PROJECT, not {name!r}.")
    return dict(zip(("project", "entity"), reversed(parts), strict=False))


@contextlib.contextmanager
def _using_wandb() -> Iterator[Any]:
    import wandb

    try:
        yield wandb
    except wandb.Error as error:
        raise JspecError(f"Weights & Biases: {str(error).rstrip('.')}. Put that right, or leave wandb out.") from None


class MetricsLog:
    def __init__(self, folder: Path, resumed_at: int, config: TrainConfig, callback: Callable[[Metrics], None] | None):
        self._path, self._callback = folder / METRICS_FILE, callback
        self._wandb: Any = None
        write_lines(self._path, rows_until(folder, resumed_at))
        self._tensorboard = _TensorBoard(folder / "tensorboard", resumed_at) if config.tensorboard else None
        if config.wandb:
            if not (id_file := folder / ".wandb_id").exists():  # A resumed run goes on in the same charts.
                write_text(id_file, uuid.uuid4().hex)
            with _using_wandb() as wandb:
                self._wandb = wandb.init(
                    **_wandb_project(config.wandb), name=folder.name, id=id_file.read_text(), resume="allow",
                    config=without(options_of(config), "hidden_states"), dir=folder,  # A URL may hold a key.
                )  # fmt: skip

    def add(self, row: Metrics) -> None:
        append_line(self._path, row)
        scalars = {key: value for key, value in row.items() if isinstance(value, int | float) and key != "step"}
        scalars |= {f"accuracy/{step}": value for step, value in enumerate(row["accuracy"])}
        if self._tensorboard is not None:
            self._tensorboard.add(row["step"], scalars)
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


class _TensorBoard:
    """tensorboardX's `SummaryWriter` writes from a thread, which a full disk kills. Training would then hang."""

    def __init__(self, folder: Path, resumed_at: int):
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = folder
        with writing(folder, "Its earlier events are intact"):
            folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(folder / "events"))
        # At this, TensorBoard drops the steps that are about to be taken again.
        self._write(resumed_at and resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in scalars.items()]})

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder, "Its earlier events are intact"):
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Every event was flushed, or its failure was raised.
            self._writer.close()
