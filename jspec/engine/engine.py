"""Continuous batching: a thin host layer over the pure round. `Engine.step` is the place to start reading."""

import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax

from jspec.common.console import announced
from jspec.common.errors import JspecError, out_of_memory, require
from jspec.common.pytrees import as_pytree
from jspec.core.protocols import Drafter, Target
from jspec.core.sequences import Sequences, fitted, length_limit
from jspec.core.settings import Settings, whole_number
from jspec.core.tree import PLAIN, TreeShape
from jspec.decode import Decoder, State
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.inbox import Inbox, Pending
from jspec.engine.policy import Bandit, Fixed, Policy
from jspec.engine.prompting import PromptLike, check_request, encode
from jspec.engine.requests import Request, Sample
from jspec.engine.scheduler import Scheduler
from jspec.engine.stats import EngineStats
from jspec.engine.turns import Turns

DEFAULT_LENGTH = 2048
LOWER_MEMORY = "Lower batch_size, max_length, prefill_chunk or nodes."
Method = TypeVar("Method", bound=Callable[..., Any])


def _guarded(method: Method) -> Method:
    """Run an engine's method in one thread at a time, after mending whatever an interrupted call left half done."""

    @functools.wraps(method)
    def guarded(engine: "Engine", *arguments: Any, **keywords: Any) -> Any:
        def work() -> Any:
            with out_of_memory("decoding", engine._memory_advice):
                engine._mend()
                return method(engine, *arguments, **keywords)

        return engine._turns.take(work)

    return cast(Method, guarded)


class Engine:
    """Runs many requests through one decoder. It is driven by `step`.

    Any thread may call it. After Ctrl-C, or an error in a callback, it can be stepped again, and no request loses its
    text.

    Args:
        decoder: The method of decoding.
        config: How to batch.
        policy: Chooses the tree for each call. The default follows `config`.
        on_finish: Called as `on_finish(request, state, row)` when a request ends, while that row of the `State` is
            still its own. It is not called again for a request if it raises.
        shared_prefix: Token ids with which many prompts begin. They are read once, and kept in one more row of cache.
    """

    def __init__(
        self,
        decoder: Decoder,
        config: EngineConfig | None = None,
        policy: Policy | None = None,
        on_finish: Callable[[Request, State, int], None] | None = None,
        shared_prefix: Sequence[int] = (),
    ):
        self.decoder, self.config, self._on_finish = decoder, config or EngineConfig(), on_finish
        require(
            decoder.mesh is None or not decoder.mesh.is_multi_process,
            "Only training runs on several hosts. Decode on one host's devices.",
        )
        self.policy = policy or default_policy(decoder, self.config)
        require(
            len(self.policy.shapes) == 1 or decoder.verifier.same_text,
            "With adaptive or speculate_up_to, timing chooses the tree, and this verifier's text depends on the "
            "tree. Use the verifier 'match'.",
        )
        self.max_length = length_limit(decoder.target.max_positions, self.config.max_length, DEFAULT_LENGTH)
        self.stats = EngineStats()
        sizes, chunk = self.config.compiled_sizes, min(self.config.chunk, self.max_length)
        self._memory_advice = _memory_advice(
            batch_size=sizes[-1], max_length=self.max_length, prefill_chunk=chunk, nodes=decoder.shape.nodes
        )
        self._scheduler = Scheduler(sizes, chunk, shared_prefix)
        self._inbox = Inbox(self.stats)
        self._turns = Turns()
        self._latest_shapes: deque[TreeShape] = deque(maxlen=2)
        self._ids = itertools.count()
        self._warm = False  # Whether the round has been compiled.
        self._in_doubt = False  # Whether the device's rows may differ from the scheduler's.
        self._batch: Batch | None = None
        self.regain_memory()

    def __repr__(self) -> str:
        return f"Engine({self.decoder!r}, {self._scheduler.running} running, {len(self._scheduler.waiting)} waiting)"

    def step(self) -> list[Request]:
        """Admit what fits, and run a few rounds.

        Returns:
            The requests that have gained tokens since `step` last returned, whichever call gave them those. One that
            `stream` or `generate` has seen to its end, or that was cancelled, is left out.
        """
        self._advance()
        return self._turns.take(self._inbox.take_updated)

    @_guarded
    def drain(self) -> list[Request]:
        """Wait for the work that the device has been given, and start no more. It returns what `step` would."""
        self._read_results()
        return self._inbox.take_updated()

    @_guarded
    def _advance(self) -> None:
        self._retire_finished()
        if self._scheduler.busy:
            self._queue_prefill()
            self._queue_rounds()
        # With overlap, the newest work stays on the device while the host handles what came before it.
        self._read_results(leave=int(self.config.overlap and self._scheduler.busy))

    def _queue_prefill(self) -> None:
        batch = self._allocated()
        with self._changing_rows():
            plan = self._scheduler.schedule()
            batch.fit(plan.kept_rows, plan.batch_size)
            for chunk in plan.chunks:
                if chunk.is_first:
                    self._begin(batch, chunk.request, chunk.shared)
                queued_at = time.perf_counter()
                self._inbox.pending.append(Pending(batch.prefill(), [chunk.request], None, queued_at))
                if chunk.row is not None:
                    batch.insert(chunk.row)

    def _begin(self, batch: Batch, request: Request, shared: int) -> None:
        request.mark("started")
        left = replace(request.settings, max_new_tokens=request.limit - len(request.token_ids))
        text = Sequences.of(request.prompt_ids + request.token_ids, left, self.max_length, request.id, request.turn)
        if shared:
            batch.begin_after_prefix(text, shared)
        else:
            batch.begin(text, (str(request.id), request.turn))

    def _queue_rounds(self) -> None:
        if not self._scheduler.running:
            return
        shape = self.policy.choose(self._scheduler.running)
        require(shape in self.policy.shapes, "The policy chose a tree that is not among its shapes.")
        # A tree that has just been chosen may only be on trial, and a short trial loses little.
        on_trial = any(latest != shape for latest in self._latest_shapes)
        self._latest_shapes.append(shape)
        rounds = 1 if self._scheduler.has_room_for_more or on_trial else self.config.rounds_per_call
        rows, queued_at = list(self._scheduler.rows), time.perf_counter()
        with self._changing_rows():
            log = self._allocated().run([bool(request) for request in rows], rounds, shape)
            self._inbox.pending.append(Pending(log, rows, shape, queued_at))

    def _read_results(self, leave: int = 0) -> None:
        self._retire_finished()
        while len(self._inbox.pending) > leave:
            try:
                jax.block_until_ready(self._inbox.pending[0].result)
            except Exception:  # The device's work has failed. After Ctrl-C, it just goes on.
                self._in_doubt = True
                raise
            self._inbox.read(self.policy)
            self._retire_finished()

    def _retire_finished(self) -> None:
        while found := self._scheduler.finished_row():
            row, request = found
            self._retire(request)
            if self._on_finish:
                self._on_finish(request, self._allocated().state, row)

    def _retire(self, request: Request) -> None:
        self._scheduler.remove(request)
        self.stats.add(request)

    @contextlib.contextmanager
    def _changing_rows(self) -> Iterator[None]:
        """A program uses up the state that it is given, so a block that is cut short cannot be resumed or undone."""
        self._in_doubt = True
        yield
        self._in_doubt = False

    def _mend(self) -> None:
        if self._in_doubt:
            self._start_afresh()
        elif self._inbox.half_read:
            self._inbox.read(self.policy)

    def _start_afresh(self) -> None:
        """Keep only the tokens that requests have been handed. They will be prefilled again."""
        with self._changing_rows():
            self._inbox.pending.clear()
            self._scheduler.restart_all()
            if self._batch is not None:
                self._batch.free()
            self._batch = None

    def _allocated(self) -> Batch:
        if self._batch is None:
            self._batch = Batch(self.decoder, self.max_length, self.config, self.policy.shapes)
        return self._batch

    def submit(
        self,
        prompt: PromptLike,
        settings: Settings | None = None,
        *,
        id: int | str | None = None,
        turn: int = 0,
        trace: bool = False,
    ) -> Request:
        """Check a request, and queue it.

        Args:
            prompt: A user's message, a list of `{"role", "content"}` messages, or token ids.
            settings: Its sampling and stopping.
            id: With the seed and `turn`, it fixes the random numbers. The default counts 0, 1, 2 and so on.
            turn: Which turn of a conversation this is.
            trace: Keep every round's tree in the request's `trace`.

        Returns:
            The request. A bad one comes back finished, with `error` set.
        """
        waiting = len(self._scheduler.waiting)
        require(
            waiting < self.config.max_queue, f"The queue is full with {waiting} requests. Step, or raise max_queue."
        )
        request = self._checked(prompt, Settings() if settings is None else settings, id, turn)
        if request.done:
            self._turns.take(lambda: self.stats.add(request))
        else:
            request.trace = [] if trace else None
            self._turns.take(lambda: self._scheduler.waiting.append(request))
        return request

    def _checked(self, prompt: PromptLike, settings: Settings, id: int | str | None, turn: int) -> Request:
        target, is_settings = self.decoder.target, isinstance(settings, Settings)
        own = (settings if is_settings else Settings()).ending_with(target.end_tokens)
        request = Request(next(self._ids) if id is None else id, turn, [], own, 0, target.origin.tokenizer)
        try:
            require(is_settings, f"settings must be a jspec.Settings, not {type(settings).__name__}.")
            request.turn = whole_number("turn", turn)
            whole = encode(target, prompt)
            request.prompt_ids = ids = fitted(whole, own, self.max_length)
            request.truncated = len(whole) - len(ids)
            check_request(target, ids, own, self.max_length, f"Prompt {request.id!r}")
            request.limit = min(own.max_new_tokens, self.max_length - len(ids))
        except JspecError as error:
            request.finish("error", str(error))
        return request

    @_guarded
    def cancel(self, request: Request) -> None:
        """End `request` now. It keeps the tokens that it has."""
        if not request.done:
            request.finish("cancelled")
            self._inbox.updated.pop(request, None)
            if request not in self._scheduler.rows:
                self._retire(request)
        self._retire_finished()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to return."""
        return self._scheduler.busy or bool(self._inbox.updated)

    def generate(
        self, prompts: Sequence[PromptLike], settings: Settings | Sequence[Settings] | None = None
    ) -> list[Sample]:
        """Run prompts to their ends. If that is interrupted, they are cancelled.

        Args:
            prompts: Each as `submit` takes it. Prompt i has the id i, so in float32 the same call gives the same text.
            settings: One for all prompts, or one for each.

        Returns:
            A sample for each prompt, in order.
        """
        require(not isinstance(prompts, str), "generate takes a list of prompts. Put a single one in a list.")
        each = settings if isinstance(settings, Sequence) else [settings] * len(prompts)
        require(len(each) == len(prompts), f"There are {len(prompts)} prompts but {len(each)} settings.")
        requests: list[Request] = []
        try:
            with announced(f"Compiling, and decoding {len(prompts)} prompts", quiet=self._warm):
                for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
                    while len(self._scheduler.waiting) >= self.config.max_queue:
                        self._advance()
                    requests.append(self.submit(prompt, own, id=index))
                for request in requests:
                    while not request.done:
                        self._advance()
        finally:
            self._withdraw(requests)
        self._warm = True
        return [request.sample() for request in requests]

    @_guarded
    def _withdraw(self, requests: list[Request]) -> None:
        """Leave nothing behind of requests that the caller never held."""
        with contextlib.ExitStack() as stack:  # It cancels the others too, if `on_finish` raises for one.
            for request in reversed(requests):
                self._inbox.updated.pop(request, None)
                if not request.done:
                    stack.callback(self.cancel, request)

    def stream(self, request: Request) -> Iterator[str]:
        """Step the engine, and yield the text of `request` piece by piece. Other requests advance too."""
        sent, done = 0, False
        while not done:
            pieces, done = self._pieces_after(request, sent)
            sent += len(pieces)
            if text := "".join(pieces):
                yield text
        require(request.error is None, str(request.error))

    @_guarded
    def _pieces_after(self, request: Request, sent: int) -> tuple[list[str], bool]:
        """The new pieces, after a step if there were none, and whether they are the last."""
        if not request.done and len(request.text_by_token) == sent:
            require(self._scheduler.busy, "This request was submitted to another engine. Stream it from that one.")
            self._advance() if self._warm else self._advance_while_cold()
        if request.done:
            self._inbox.updated.pop(request, None)
        return request.text_by_token[sent:], request.done

    def _advance_while_cold(self) -> None:
        """Read a prompt first, so that its first token need not wait for the round to compile."""
        self._read_results()
        if not self._scheduler.running:
            self._queue_prefill()
            self._read_results()
            return
        with self._compiling() as batch:
            batch.warm_up_rounds([bool(request) for request in self._scheduler.rows])

    @_guarded
    def warm_up(self) -> None:
        """Compile every program now, and on a GPU build its CUDA graphs, so that a run pays for neither."""
        self.flush()
        with announced("Compiling the round"), self._compiling() as batch:
            batch.warm_up(self._scheduler.shares_prefix)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[Batch]:
        started, batch = time.perf_counter(), self._allocated()
        with self._changing_rows():
            yield batch
        self.stats.compile_seconds += time.perf_counter() - started
        self._warm = True

    @_guarded
    def flush(self) -> None:
        """Forget all cached state. Running requests keep their tokens, and prefill them again."""
        self._read_results()
        with self._changing_rows():
            self._scheduler.restart_all()
            if self._batch is not None:
                self._batch.fit([], 1)

    @_guarded
    def update_weights(self, *, target: Target | None = None, drafter: Drafter | None = None) -> None:
        """Swap in a `target` or a `drafter` of the same structure, and flush. Nothing compiles."""
        decoder = self.decoder
        for name, new in (("target", target), ("drafter", drafter)):
            if new is not None:
                require(
                    _structure(as_pytree(new)) == _structure(getattr(decoder, name)),
                    f"The new {name} differs from the old in structure, shape or dtype. Build a new engine for it.",
                )
                decoder = decoder.replace(**{name: new})
        self.flush()
        with self._changing_rows():
            self.decoder = decoder
            if self._batch is not None:
                self._batch.use(decoder)

    @_guarded
    def release_memory(self) -> None:
        """Flush, and free the caches, for instance to train. The next step allocates them again."""
        self._read_results()
        self._start_afresh()

    @_guarded
    def regain_memory(self) -> Batch:
        """Allocate the caches now, if they were released. It returns them, for jspec's own use."""
        return self._allocated()


def default_policy(decoder: Decoder, config: EngineConfig) -> Policy:
    require(
        decoder.shape != PLAIN or not (config.adaptive or config.speculate_up_to),
        "adaptive and speculate_up_to need a drafter other than 'none'.",
    )
    return Bandit.below(decoder.shape) if config.adaptive else Fixed(decoder.shape, config.speculate_up_to)


def _memory_advice(**options: int) -> str:
    """Names those of the `options` that can still be lowered."""
    return f"Lower {' or '.join(f'{name} (now {value})' for name, value in options.items() if value > 1)}."


def _structure(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
