"""The training loop: take steps, validate, log and checkpoint."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.common.console import announced, progress, say
from jspec.common.errors import JspecError
from jspec.common.half_width import as_stored
from jspec.common.profiling import profiled
from jspec.common.pytrees import Notes
from jspec.common.sharding import DATA, on_any_host, place, to_host
from jspec.data.sample import CorpusSample
from jspec.heads.head import Head
from jspec.hidden_states.store import FeatureStore
from jspec.models.outline import Outline
from jspec.storage.files import PathLike
from jspec.training.checkpoints import FOLDER as CHECKPOINTS
from jspec.training.checkpoints import Checkpoints
from jspec.training.features import check_before_training, choose_source, compute_features, fill_cache, read_features
from jspec.training.first_head import show_features
from jspec.training.hosts import is_first_host
from jspec.training.log import Metrics, MetricsLog, rows_until
from jspec.training.packing import Rows, columns_for_step, rows_for_step
from jspec.training.plan import Plan
from jspec.training.step import Learned, start_learning, train_step, with_params, without_params
from jspec.training.validation import Scores, Validation

_STEPS_BETWEEN_POLLS = 10  # Several hosts agree on whether to stop only this often, since each time they wait.
_keys_of_steps = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


@dataclass
class Run:
    target: Outline
    plan: Plan
    held_out: list[CorpusSample]
    notes: Callable[[], Notes]  # For the heads that it stores.
    folder: Path
    is_kept: bool  # Whether the folder outlives the call, so that checkpoints are worth writing.
    profile: PathLike | None = None
    on_metrics: Callable[[Metrics], None] | None = None

    def __post_init__(self) -> None:
        self.config, self.packing, self.objective = self.plan.config, self.plan.packing, self.plan.objective
        self.steps, self.rows_per_step = self.config.steps or 0, self.plan.rows_per_step

    def fit(self) -> Head:
        """The trained head, whole on every host."""
        head, config, total, length = self.plan.head, self.config, len(self.packing), self.packing.length
        epochs = self.steps * self.rows_per_step / total
        say(f"Training {self.steps} steps of {self.rows_per_step} x {length} tokens: {epochs:.1f} epochs.")
        recur = (self.steps - 1) * self.rows_per_step >= total  # Filling the last step of one epoch does not count.
        if self.plan.source:
            check_before_training(self.plan.source, self.packing, self.held_out)
        self._source = choose_source(self.target, self.plan.source, head.taps, config, self.folder, self.packing, recur)
        self._prepare(head)
        learned = start_learning(head, self.objective.optimizer, self.target.mesh)
        head = place(without_params(head), self.target.mesh)
        self._checkpoints = Checkpoints(self.folder / CHECKPOINTS) if self.is_kept else None
        first, learned = self._checkpoints.restore(learned) if self._checkpoints else (0, learned)
        if first:
            say(f"Resuming from step {first}.")
        self._scores = Scores(self.folder if self.is_kept else None, self.notes, rows_until(self.folder, first))
        log = MetricsLog(self.folder, first, config, self.on_metrics) if is_first_host() else None
        with contextlib.closing(log) if log else contextlib.nullcontext():
            if isinstance(self._source, FeatureStore) and first < self.steps:
                needed = np.unique(np.concatenate([self.batch(step) for step in range(first + 1, self.steps + 1)]))
                fill_cache(self._source, self.packing, needed, head.taps)
            learned = self._take_steps(first, learned, head, log)
        self._scores.conclude()
        head = with_params(head, place(to_host(learned.params), self.target.mesh))
        head.finish()
        return head

    def _take_steps(self, first: int, learned: Learned, head: Head, log: MetricsLog | None) -> Learned:
        """The host stays a step ahead: it loads and queues a step while the one before runs, then reads its metrics.

        It waits for the device only to validate, to save or to stop.
        """
        config, checkpoints = self.config, self._checkpoints
        seen = sum(int(self.packing.supervised[self.batch(step)].sum()) for step in range(1, first + 1))
        at_start = self._validate(head, learned, 0) if self._validation and not first else {}
        # Made now, since reading a key back from the device would wait for the step in flight.
        keys = np.asarray(_keys_of_steps(jax.random.PRNGKey(config.seed), np.arange(self.steps + 1)))
        to_profile = self.profile and min(first + 2, self.steps)  # The first step compiles.
        unread: list[tuple[int, Metrics]] = []
        with (
            announced("Compiling the training step, and training"),
            progress("Training", self.steps, first) as update,
            _deferred_signals() as signals,
        ):

            def record(step: int, on_device: Metrics, validates: bool = False) -> None:
                nonlocal seen
                measured = self._checked(step, on_device)
                if log and step == 1 and at_start:  # A step measures its loss before it changes the weights.
                    log.add({"step": 0, "tokens": 0, **measured, **at_start})
                seen += int(self.packing.supervised[self.batch(step)].sum())
                score = self._validate(head, learned, step) if validates else {}
                if log:
                    log.add({"step": step, "tokens": seen, **measured, **score})
                update(step, f"loss {measured['loss']:.3f}, accuracy {measured['accuracy'][0]:.0%}")

            for step in range(first + 1, self.steps + 1):
                try:
                    rows, features, sampled = self._inputs(step)
                except JspecError:  # The source has failed, as a server may. The steps so far are sound.
                    while unread:
                        record(*unread.pop())
                    if checkpoints and step - 1 > first and jax.process_count() == 1:
                        checkpoints.save(step - 1, learned)
                        say(f"Saved at step {step - 1}. Run the same command to go on.")
                    raise
                with profiled(self.profile if step == to_profile else None):
                    learned, metrics = train_step(
                        learned, as_stored(head), as_stored(self.target), rows, features, keys[step], self.objective,
                        *sampled,
                    )  # fmt: skip
                    if step == to_profile:
                        jax.block_until_ready(metrics)
                while unread:
                    record(*unread.pop())
                validates = bool(self._validation) and self._is_due(step, config.validate_every)
                saves = self._is_due(step, config.checkpoint_every)
                polls = saves or jax.process_count() == 1 or step % _STEPS_BETWEEN_POLLS == 0
                stop = polls and on_any_host(signals[0] if signals else 0)
                if validates or saves or stop or step + 1 == to_profile:
                    record(step, metrics, validates)
                else:
                    unread.append((step, metrics))
                if checkpoints and (saves or stop):
                    checkpoints.save(step, learned)
                    if log:
                        log.plot()
                if stop:
                    say(f"Stopped at step {step}." + (" Run the same command to go on." if checkpoints else ""))
                    raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
        return learned

    def _is_due(self, step: int, every: int | None) -> bool:
        return bool(every and step % every == 0) or step == self.steps

    def _validate(self, head: Head, learned: Learned, step: int) -> Metrics:
        assert self._validation is not None
        whole = to_host(with_params(head, learned.params))
        score = self._validation.acceptance_length(whole)
        self._scores.add(step, score, whole)
        return {"acceptance_length": score}

    def _prepare(self, head: Head) -> None:
        """Show the head some features, and compute those of the held-out samples."""
        target, source = self.target, self._source

        def taps_in(row: Rows) -> np.ndarray:
            if source:
                features = read_features(source, row, head.taps)
            else:
                features = to_host(compute_features(as_stored(target), row, head.taps, self.objective.kernel))
            return features[0, :, : -target.hidden_size].astype(target.dtype)

        show_features(head, self.packing, taps_in, self.config.seed)
        self._draft_ids = to_host(head.token_ids())
        if self.config.sampled_vocab:
            self._frequency = self.packing.token_counts(target.vocab_size)[self._draft_ids]
        held_out, length = self.held_out, self.packing.length
        self._validation = Validation(target, held_out, taps_in, length, self.config) if held_out else None

    def batch(self, step: int) -> np.ndarray:
        """The rows of a step, which is counted from 1."""
        return rows_for_step(step - 1, self.rows_per_step, len(self.packing), self.config.seed)

    def _inputs(self, step: int) -> tuple[Rows, Any, tuple[np.ndarray, ...]]:
        """A step's rows and its features from the source, on the devices, and its sample of the draft vocabulary."""
        rows = self.packing.rows(self.batch(step))
        sampled = self._sampled_vocabulary(step, rows)
        features = self._source and read_features(self._source, rows, self.plan.head.taps)
        rows, features = place((rows, features), self.target.mesh, DATA)
        return rows, features, sampled

    def _sampled_vocabulary(self, step: int, rows: Rows) -> tuple[np.ndarray, ...]:
        """The `columns` and `offsets` of `train_step`."""
        count, is_corrected = self.config.sampled_vocab, self.plan.defaults.corrects_sampling
        if not count:
            return ()
        in_batch = np.isin(self._draft_ids, rows.tokens[rows.supervised])
        if is_corrected:  # A head copies from its prompt, so it must also be shown where that is wrong.
            with_prompts = np.isin(self._draft_ids, rows.tokens[rows.samples >= 0])
            if 2 * with_prompts.sum() <= count + in_batch.sum():  # They leave half of the draws.
                in_batch = with_prompts
        columns, offsets = columns_for_step(step, count, self._frequency, in_batch, self.config.seed)
        return (columns, offsets) if is_corrected else (columns,)

    def _checked(self, step: int, on_device: Metrics) -> Metrics:
        measured = {name: value.tolist() for name, value in on_device.items()}
        if not math.isfinite(measured["loss"] + measured["gradient_norm"]):
            latest = self._checkpoints and self._checkpoints.latest
            kept = f" The checkpoint of step {latest} is intact." if latest else ""
            raise JspecError(f"The loss or its gradient is not finite at step {step}.{kept} Try a lower learning_rate.")
        return measured


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that a step can finish and be saved. A second one acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def note(number: int, _: Any) -> None:
        received.append(number)
        signal.signal(number, previous[number])

    previous: dict[int, Any] = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
