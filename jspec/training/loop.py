"""The training loop: take steps, validate, log and checkpoint."""

import contextlib
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jspec.common.console import announced, progress, say
from jspec.common.errors import JspecError
from jspec.common.profiling import profiled
from jspec.common.pytrees import Notes
from jspec.common.sharding import DATA, on_any_host, place, to_host
from jspec.data.sample import CorpusSample
from jspec.heads.head import Head
from jspec.models.model import Model
from jspec.storage.files import PathLike
from jspec.training.checkpoints import Checkpoints
from jspec.training.config import TrainConfig
from jspec.training.features import choose_cache, compute_features
from jspec.training.hosts import is_first_host
from jspec.training.log import Log, Metrics, MetricsLog, rows_until
from jspec.training.objectives import Objective
from jspec.training.packing import Packing, Rows, columns_for_step, rows_for_step
from jspec.training.signals import deferred_signals
from jspec.training.step import Learned, start_learning, train_step, with_params, without_params
from jspec.training.validation import Scores, Validation


@dataclass
class Run:
    target: Model
    config: TrainConfig  # With its steps and its learning rate settled.
    objective: Objective
    packing: Packing
    rows_per_step: int
    held_out: list[CorpusSample]
    notes: Callable[[], Notes]  # For the heads that it stores.
    folder: Path
    is_kept: bool  # Whether the folder outlives the call, so that checkpoints are worth writing.
    profile: PathLike | None = None
    on_metrics: Callable[[Metrics], None] | None = None

    def fit(self, head: Head) -> Head:
        """The trained head, whole on every host."""
        config, total, length = self.config, len(self.packing), self.packing.length
        epochs = config.steps * self.rows_per_step / total
        say(f"Training {config.steps} steps of {self.rows_per_step} x {length} tokens: {epochs:.1f} epochs.")
        self._cache = choose_cache(self.target, head.taps, config, self.folder, total * length, recur=epochs > 1)
        validation = self._prepare(head)
        learned = start_learning(head, self.objective.optimizer, self.target.mesh)
        head = place(without_params(head), self.target.mesh)
        self._checkpoints = checkpoints = Checkpoints(self.folder / "checkpoints") if self.is_kept else None
        first, learned = checkpoints.restore(learned) if checkpoints else (0, learned)
        if first:
            say(f"Resuming from step {first}.")
        if self._cache and first < config.steps:
            needed = np.unique(np.concatenate([self.batch(step) for step in range(first + 1, config.steps + 1)]))
            self._cache.fill(self.packing, needed)
        seen = sum(int(self.packing.supervised[self.batch(step)].sum()) for step in range(1, first + 1))
        scores = Scores(self.folder if self.is_kept else None, self.notes, rows_until(self.folder, first))

        def validate(step: int) -> Metrics:
            if validation is None or (step % config.validate_every and step != config.steps):
                return {}
            whole = to_host(with_params(head, learned.params))
            score = validation.acceptance_length(whole)
            scores.add(step, score, whole)
            return {"acceptance_length": score}

        at_start = {} if first else validate(0)
        with (
            contextlib.closing(
                MetricsLog(self.folder, first, config, self.on_metrics) if is_first_host() else Log()
            ) as log,
            announced("Compiling the training step, and training"),
            progress("Training", config.steps, first) as update,
            deferred_signals() as signals,
        ):
            for step in range(first + 1, config.steps + 1):
                with profiled(self.profile if step == min(first + 2, config.steps) else None):  # The first compiles.
                    learned, measured = self._take_step(step, learned, head)
                if step == 1 and at_start:  # A step measures its loss before it changes the weights.
                    log.add({"step": 0, "tokens": 0, **measured, **at_start})
                seen += int(self.packing.supervised[self.batch(step)].sum())
                log.add({"step": step, "tokens": seen, **measured, **validate(step)})
                update(step, f"loss {measured['loss']:.3f}, accuracy {measured['accuracy'][0]:.0%}")
                stop = on_any_host(signals[0] if signals else 0)
                if checkpoints and (stop or step % config.checkpoint_every == 0 or step == config.steps):
                    checkpoints.save(step, learned)
                    log.plot()
                if stop:
                    say(f"Stopped at step {step}." + (" Run the same command to go on." if checkpoints else ""))
                    raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
        scores.conclude()
        head = with_params(head, place(to_host(learned.params), self.target.mesh))
        head.finish()
        return head

    def _prepare(self, head: Head) -> Validation | None:
        """Show the head some features, and compute those of the held-out samples."""
        target, cache = self.target, self._cache

        def taps_in(row: Rows) -> np.ndarray:
            features = (
                cache.read(row) if cache else to_host(compute_features(target, row, head.taps, self.objective.kernel))
            )
            return features[0, :, : -target.hidden_size].astype(target.dtype)

        row = self.packing.rows([0])
        head.calibrate(taps_in(row)[row.samples[0] >= 0])
        self._draft_ids = to_host(head.token_ids())
        if self.config.sampled_vocab:
            self._frequency = self.packing.token_counts(target.vocab_size)[self._draft_ids]
        return Validation(target, self.held_out, taps_in, self.packing.length, self.config) if self.held_out else None

    def batch(self, step: int) -> np.ndarray:
        """The rows of a step, which is counted from 1."""
        return rows_for_step(step - 1, self.rows_per_step, len(self.packing), self.config.seed)

    def _take_step(self, step: int, learned: Learned, head: Head) -> tuple[Learned, Metrics]:
        config, rows, columns = self.config, self.packing.rows(self.batch(step)), None
        if config.sampled_vocab:
            in_batch = np.isin(self._draft_ids, rows.tokens[rows.supervised])
            columns = columns_for_step(step, config.sampled_vocab, self._frequency, in_batch, config.seed)
        key = np.asarray(jax.random.fold_in(jax.random.PRNGKey(config.seed), step))
        inputs = place((rows, self._cache and self._cache.read(rows)), self.target.mesh, DATA)
        learned, metrics = train_step(learned, head, self.target, *inputs, key, self.objective, columns)
        measured = {name: value.tolist() for name, value in metrics.items()}
        if not math.isfinite(measured["loss"] + measured["gradient_norm"]):
            latest = self._checkpoints and self._checkpoints.latest
            kept = f" The checkpoint of step {latest} is intact." if latest else ""
            raise JspecError(f"The loss or its gradient is not finite at step {step}.{kept} Try a lower learning_rate.")
        return learned, measured
