"""Continuous batching: a thin host layer over the pure round. `Engine.step` is the place to start reading."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from jspec.common.console import announced
from jspec.common.errors import JspecError, out_of_memory, require
from jspec.common.pytrees import as_pytree
from jspec.core.protocols import Drafter, Target, verifier_flag
from jspec.core.sequences import Sequences, fitted, length_limit
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN, TreeShape
from jspec.decode import Decoder, State
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.inbox import Inbox, Pending
from jspec.engine.policy import Bandit, Fixed, Policy
from jspec.engine.prompting import PromptLike, check_request, encode
from jspec.engine.requests import Request, Sample
from jspec.engine.scheduler import Plan, Scheduler
from jspec.engine.stats import EngineStats

DEFAULT_LENGTH = 2048
LOWER_MEMORY = "Lower batch_size, max_length, prefill_chunk or nodes."


class Engine:
    """Runs many requests through one decoder. It is driven by `step`, from one thread.

    Args:
        decoder: The method of decoding.
        config: How to batch.
        policy: Chooses the tree for each call. The default follows `config`.
        on_finish: Called as `on_finish(request, state, row)` when a request ends, while that row of the `State` is
            still its own.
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
            len(self.policy.shapes) == 1 or verifier_flag(decoder.verifier, "same_text"),
            "With adaptive or speculate_up_to, timing chooses the tree, and this verifier's text depends on the "
            "tree. Use the verifier 'match'.",
        )
        self.max_length = length_limit(decoder.target.max_positions, self.config.max_length, DEFAULT_LENGTH)
        self.stats = EngineStats()
        self._batch: Batch | None = None
        self._scheduler = Scheduler(self.config.compiled_sizes, self.regain_memory().chunk, shared_prefix)
        self._inbox = Inbox(self.stats)
        self._latest_shapes: deque[TreeShape] = deque(maxlen=2)
        self._ids = itertools.count()
        self._warm = False  # Whether the round has been compiled.

    def __repr__(self) -> str:
        return f"Engine({self.decoder!r}, {self._scheduler.running} running, {len(self._scheduler.waiting)} waiting)"

    @out_of_memory("decoding", LOWER_MEMORY)
    def step(self) -> list[Request]:
        """Admit what fits, and run a few rounds.

        Returns:
            The requests that gained tokens.
        """
        if self.busy:
            plan = self._scheduler.schedule()
            self._run_prefill(plan)
            self._run_rounds(plan)
        # With overlap, the newest work stays on the device while the host handles what came before it.
        return self._finish(leave=int(self.config.overlap and self.busy))

    def _run_prefill(self, plan: Plan) -> None:
        batch = self.regain_memory()
        batch.fit(plan.kept_rows, len(plan.rows))
        for chunk in plan.chunks:
            request = chunk.request
            if chunk.is_first:
                request.mark("started")
                left = replace(request.settings, max_new_tokens=request.limit - len(request.token_ids))
                text = Sequences.of(
                    request.prompt_ids + request.token_ids, left, self.max_length, request.id, request.turn
                )
                if chunk.shared:
                    batch.begin_after_prefix(text, chunk.shared)
                else:
                    batch.begin(text, (str(request.id), request.turn))
            queued_at = time.perf_counter()
            self._inbox.pending.append(Pending(batch.prefill(), [request], None, queued_at))
            if chunk.row is not None:
                batch.insert(chunk.row)

    def _run_rounds(self, plan: Plan) -> None:
        if not any(plan.rows):
            return
        shape = self.policy.choose(self._scheduler.running)
        # A tree that has just been chosen may only be on trial, and a short trial loses little.
        on_trial = any(latest != shape for latest in self._latest_shapes)
        self._latest_shapes.append(shape)
        rounds = 1 if plan.has_room_for_more or on_trial else self.config.rounds_per_call
        queued_at = time.perf_counter()
        log = self.regain_memory().run([bool(request) for request in plan.rows], rounds, shape)
        self._inbox.pending.append(Pending(log, plan.rows, shape, queued_at))

    def _finish(self, leave: int = 0) -> list[Request]:
        updated: dict[Request, None] = {}
        for request in self._inbox.read(self.policy, leave):
            updated[request] = None
            if request.done:
                self._retire(request)
        return list(updated)

    def _retire(self, request: Request) -> None:
        if self._on_finish and request in self._scheduler.rows:
            self._on_finish(request, self.regain_memory().state, self._scheduler.rows.index(request))
        self._scheduler.remove(request)
        self.stats.add(request)

    def submit(
        self,
        prompt: PromptLike,
        settings: Settings | None = None,
        *,
        id: int | str | None = None,
        turn: int = 0,
        trace: bool = False,
    ) -> Request:
        """Queue a request.

        Args:
            prompt: A user's message, a list of `{"role", "content"}` messages, or token ids.
            settings: Its sampling and stopping.
            id: With the seed and `turn`, it fixes the random numbers. The default counts 0, 1, 2 and so on.
            turn: Which turn of a conversation this is.
            trace: Keep every round's tree in the request's `trace`.

        Returns:
            The request. A bad one comes back finished, with `error` set.
        """
        waiting, target = self._scheduler.waiting, self.decoder.target
        require(
            len(waiting) < self.config.max_queue,
            f"The queue is full with {len(waiting)} requests. Step, or raise max_queue.",
        )
        settings = (settings or Settings()).ending_with(target.end_tokens)
        request = Request(next(self._ids) if id is None else id, turn, [], settings, 0, target.origin.tokenizer)
        try:
            whole = encode(target, prompt)
            request.prompt_ids = ids = fitted(whole, settings, self.max_length)
            request.truncated = len(whole) - len(ids)
            check_request(target, ids, settings, self.max_length, f"Prompt {request.id!r}")
        except JspecError as error:
            request.finish("error", str(error))
            self.stats.add(request)
            return request
        request.limit = min(settings.max_new_tokens, self.max_length - len(ids))
        request.trace = [] if trace else None
        waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """End `request` now. It keeps the tokens that it has."""
        if not request.done:
            request.finish("cancelled")
            if request in self._scheduler.waiting:
                self._scheduler.waiting.remove(request)
            self._retire(request)

    @property
    def busy(self) -> bool:
        """Whether any request is waiting or running."""
        return self._scheduler.busy

    def generate(
        self, prompts: Sequence[PromptLike], settings: Settings | Sequence[Settings] | None = None
    ) -> list[Sample]:
        """Run prompts to their ends.

        Args:
            prompts: Each as `submit` takes it. Prompt i has the id i, so the same call gives the same text.
            settings: One for all prompts, or one for each.

        Returns:
            A sample for each prompt, in order.
        """
        require(not isinstance(prompts, str), "generate takes a list of prompts. Put a single one in a list.")
        each = settings if isinstance(settings, Sequence) else [settings] * len(prompts)
        require(len(each) == len(prompts), f"There are {len(prompts)} prompts but {len(each)} settings.")
        requests = []
        with announced(f"Compiling, and decoding {len(prompts)} prompts", quiet=self._warm):
            for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
                while len(self._scheduler.waiting) >= self.config.max_queue:
                    self.step()
                requests.append(self.submit(prompt, own, id=index))
            for request in requests:
                while not request.done:
                    self.step()
        self._warm = True
        return [request.sample() for request in requests]

    def stream(self, request: Request) -> Iterator[str]:
        """Step the engine, and yield the text of `request` piece by piece. Other requests advance too."""
        sent = 0
        while True:
            if len(text := request.text) > sent:
                yield text[sent:]
                sent = len(text)
            if request.done:
                break
            self.step() if self._warm else self._step_while_cold()
        require(request.error is None, str(request.error))

    @out_of_memory("decoding", LOWER_MEMORY)
    def _step_while_cold(self) -> None:
        """Read a prompt first, so that its first token need not wait for the round to compile."""
        if not self._scheduler.running:
            self._run_prefill(self._scheduler.schedule())
            self._finish()
            return
        started = time.perf_counter()
        for shape in self.policy.shapes:  # Running no rounds compiles them, outside the times of real calls.
            jax.block_until_ready(self.regain_memory().run([bool(one) for one in self._scheduler.rows], 0, shape))
        self.stats.compile_seconds += time.perf_counter() - started
        self._warm = True

    @out_of_memory("decoding", LOWER_MEMORY)
    def warm_up(self) -> None:
        """Compile every program now, so that none compiles in the middle of a run."""
        started = time.perf_counter()
        self.flush()
        with announced("Compiling the round"):
            self.regain_memory().compile()
        self.stats.compile_seconds += time.perf_counter() - started
        self._warm = True

    def flush(self) -> None:
        """Forget all cached state. Running requests keep their tokens, and prefill them again."""
        self._finish()
        self._scheduler.restart_all()
        if self._batch is not None:
            self._batch.fit([], 1)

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
        self.decoder = decoder
        if self._batch is not None:
            self._batch.use(decoder)

    def release_memory(self) -> None:
        """Flush, and free the caches, for instance to train. The next step allocates them again."""
        self._finish()
        self._batch = None
        self.flush()

    @out_of_memory("decoding", LOWER_MEMORY)
    def regain_memory(self) -> Batch:
        """Allocate the caches now, if they were released. It returns them, for jspec's own use."""
        if self._batch is None:
            self._batch = Batch(self.decoder, self.max_length, self.config, self.policy.shapes)
        return self._batch


def default_policy(decoder: Decoder, config: EngineConfig) -> Policy:
    require(
        decoder.shape != PLAIN or not (config.adaptive or config.speculate_up_to),
        "adaptive and speculate_up_to need a drafter other than 'none'.",
    )
    return Bandit.below(decoder.shape) if config.adaptive else Fixed(decoder.shape, config.speculate_up_to)


def _structure(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
