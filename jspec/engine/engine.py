"""Continuous batching: a thin host layer over the pure round."""

import itertools
import operator
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jspec.console import warn
from jspec.decode import Decoder, Round
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.methods import model_of
from jspec.engine.policy import Bandit, Call, Fixed, Policy
from jspec.engine.requests import Request, Sample
from jspec.engine.stats import EngineStats
from jspec.engine.traces import trace_entry
from jspec.errors import JspecError, out_of_memory, require
from jspec.models.model import Model
from jspec.models.tokenizer import Message
from jspec.protocols import Drafter, trait
from jspec.pytrees import as_pytree, take_rows
from jspec.sequences import Emitted, Sequences, check_prompt, length_limit
from jspec.settings import Settings
from jspec.tree import PLAIN, TreeShape

PromptLike = str | Sequence[Message] | Sequence[int]  # A user message, a conversation, or token ids.
DEFAULT_LENGTH = 2048
LOWER_MEMORY = "Lower batch_size, max_length, prefill_chunk or nodes."


@dataclass(frozen=True)
class _InFlight:
    """Work that the device has been given and the host has not read yet."""

    result: Emitted | Round
    rows: list[Request | None]
    shape: TreeShape | None  # None for a prefill chunk.
    queued_at: float


class Engine:
    """Runs many requests through one decoder. It is driven by `step`, from one thread."""

    def __init__(self, decoder: Decoder, config: EngineConfig | None = None, policy: Policy | None = None):
        self.decoder, self.config = decoder, config or EngineConfig()
        require(
            decoder.mesh is None or not decoder.mesh.is_multi_process,
            "Only training runs on several hosts. Decode on one host's devices.",
        )
        self.policy = policy or default_policy(decoder, self.config)
        require(
            len(self.policy.shapes) == 1 or trait(decoder.verifier, "same_text"),
            "With adaptive or speculate_up_to, timing chooses the tree, and this verifier's text depends on the "
            "tree. Use the verifier 'match'.",
        )
        self.max_length = length_limit(decoder.target.max_positions, self.config.max_length, DEFAULT_LENGTH)
        self.stats = EngineStats()
        self._waiting: deque[Request] = deque()
        self._prefilling: tuple[Request, int] | None = None  # With the chunks that it has left.
        self._slots: list[Request | None] = [None]
        self._in_flight: deque[_InFlight] = deque()
        self._latest_shapes: deque[TreeShape] = deque(maxlen=2)
        self._ids = itertools.count()
        self._made_at = self._last_result_at = time.perf_counter()
        self._batch: Batch | None = None
        self._warm = False  # Whether the round has been compiled.
        self.regain_memory()

    def submit(
        self,
        prompt: PromptLike,
        settings: Settings | None = None,
        *,
        id: int | str | None = None,
        turn: int = 0,
        trace: bool = False,
    ) -> Request:
        """Queue a request. A bad one comes back finished, with `error` set. Ids default to 0, 1, 2, ..."""
        waiting = len(self._waiting)
        require(
            waiting < self.config.max_queue, f"The queue is full with {waiting} requests. Step, or raise max_queue."
        )
        target = model_of(self.decoder)
        settings = (settings or Settings()).ending_with(target.end_tokens)
        request = Request(next(self._ids) if id is None else id, turn, [], settings, 0, target.origin.tokenizer)
        try:
            request.prompt_ids = ids = encode(target, prompt)
            check_request(target, ids, settings, self.max_length, f"Prompt {request.id!r}")
        except JspecError as error:
            request.finish("error", str(error))
            self.stats.add(request)
            return request
        request.limit = min(settings.max_new_tokens, self.max_length - len(ids))
        request.trace = [] if trace else None
        self._waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """End a request now. It keeps the tokens that it has."""
        if not request.done:
            request.finish("cancelled")
            if request in self._waiting:
                self._waiting.remove(request)
            self._retire(request)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._prefilling or self._running())

    @out_of_memory("decoding", LOWER_MEMORY)
    def step(self) -> list[Request]:
        """Admit what fits, run a few rounds, and return the requests that gained tokens."""
        if self.busy:
            batch = self.regain_memory()
            self._fit(batch)
            self._admit(batch)
            if self._running():
                self._run_rounds(batch)
        return self._collect(keep=int(self.config.overlap and self.busy))

    def generate(
        self, prompts: Sequence[PromptLike], settings: Settings | Sequence[Settings] | None = None
    ) -> list[Sample]:
        """Run prompts to their ends. Prompt i has the id i, so the same call gives the same text."""
        require(not isinstance(prompts, str), "generate takes a list of prompts. Put a single one in a list.")
        each = settings if isinstance(settings, Sequence) else [settings] * len(prompts)
        require(len(each) == len(prompts), f"There are {len(prompts)} prompts but {len(each)} settings.")
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            while len(self._waiting) >= self.config.max_queue:
                self.step()
            requests.append(self.submit(prompt, own, id=index))
        for request in requests:
            while not request.done:
                self.step()
        return [request.sample() for request in requests]

    def stream(self, request: Request) -> Iterator[str]:
        """Step the engine, and yield a request's text piece by piece. Other requests advance too."""
        sent = 0
        while True:
            if len(text := request.text) > sent:
                yield text[sent:]
                sent = len(text)
            if request.done:
                break
            if self._warm:
                self.step()
            elif request.token_ids or self._running():
                self._compile_rounds()
            else:
                self._prefill_only()
        require(request.error is None, str(request.error))

    @out_of_memory("decoding", LOWER_MEMORY)
    def warm_up(self) -> None:
        """Compile every program now, so that none compiles in the middle of a run."""
        started = time.perf_counter()
        self.flush()
        self.regain_memory().compile()
        self._slots, self._warm = [None], True
        self.stats.compile_seconds += time.perf_counter() - started

    def flush(self) -> None:
        """Forget all cached state. Running requests keep their tokens, and prefill them again."""
        self._collect(keep=0)
        started = [request for request in self._slots if request] + ([self._prefilling[0]] if self._prefilling else [])
        self._waiting.extendleft(reversed(started))
        self._slots, self._prefilling = [None] * len(self._slots), None

    def update_weights(self, *, target: Model | None = None, drafter: Drafter | None = None) -> None:
        """Swap in a target or drafter of the same structure, and flush. Nothing compiles."""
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
        self.flush()
        self._batch, self._slots = None, [None]

    @out_of_memory("decoding", LOWER_MEMORY)
    def regain_memory(self) -> Batch:
        if self._batch is None:
            self._batch = Batch(self.decoder, self.max_length, self.config, self.policy.shapes)
        return self._batch

    @out_of_memory("decoding", LOWER_MEMORY)
    def _prefill_only(self) -> None:
        """A step with no rounds, so that a first token need not wait for them to compile."""
        self._fit(batch := self.regain_memory())
        self._admit(batch)
        self._collect(keep=0)

    @out_of_memory("decoding", LOWER_MEMORY)
    def _compile_rounds(self) -> None:
        """Run no rounds of each tree, which keeps compiling out of the times of the calls that follow."""
        started, batch = time.perf_counter(), self.regain_memory()
        for shape in self.policy.shapes:
            jax.block_until_ready(batch.run([bool(request) for request in self._slots], 0, shape))
        self.stats.compile_seconds += time.perf_counter() - started
        self._warm = True

    def _running(self) -> list[int]:
        return [slot for slot, request in enumerate(self._slots) if request]

    def _fit(self, batch: Batch) -> None:
        running = self._running()
        wanted = min(self.config.batch_size or 1, len(running) + bool(self._prefilling) + len(self._waiting))
        if batch.fit(running, wanted):
            self._slots = [self._slots[slot] for slot in running] + [None] * (batch.size - len(running))

    def _admit(self, batch: Batch) -> None:
        # One chunk per free slot: an empty batch fills at once, and a full one hardly waits.
        for _ in range(self._slots.count(None)):
            if self._prefilling is None:
                if not self._waiting:
                    return
                request = self._waiting.popleft()
                self._begin(batch, request)
                self._prefilling = request, -(-(len(request.prompt_ids) + len(request.token_ids)) // batch.chunk)
            request, chunks = self._prefilling
            queued_at = time.perf_counter()
            self._in_flight.append(_InFlight(batch.prefill(), [request], None, queued_at))
            self._prefilling = (request, chunks - 1) if chunks > 1 else None
            if chunks == 1:
                slot = self._slots.index(None)
                batch.insert(slot)
                self._slots[slot] = request

    def _begin(self, batch: Batch, request: Request) -> None:
        request.mark("started")
        left = replace(request.settings, max_new_tokens=request.limit - len(request.token_ids))
        batch.begin(
            Sequences.of(request.prompt_ids + request.token_ids, left, self.max_length, request.id, request.turn)
        )

    def _run_rounds(self, batch: Batch) -> None:
        shape = self.policy.choose(len(self._running()))
        # While prompts wait for slots that are free, come back for them after one round.
        admitting = None in self._slots and (self._prefilling or self._waiting)
        # A tree that has just been chosen may only be on trial, and a short trial loses little.
        on_trial = any(latest != shape for latest in self._latest_shapes)
        self._latest_shapes.append(shape)
        rounds, queued_at = 1 if admitting or on_trial else self.config.rounds_per_call, time.perf_counter()
        log = batch.run([bool(request) for request in self._slots], rounds, shape)
        self._in_flight.append(_InFlight(log, list(self._slots), shape, queued_at))

    def _collect(self, keep: int) -> list[Request]:
        updated: dict[Request, None] = {}
        while len(self._in_flight) > keep:
            work = self._in_flight.popleft()
            result = jax.device_get(work.result)
            self._account(work, result)
            passes: Sequence[Emitted | Round] = [result] if isinstance(result, Emitted) else _rounds_in(result)
            for one, (row, request) in itertools.product(passes, enumerate(work.rows)):
                emitted = one if isinstance(one, Emitted) else one.emitted
                if request is None or request.done or not (count := emitted.count[row]):
                    continue
                request.extend(emitted.tokens[row, :count].tolist(), emitted.logprobs[row, :count].tolist())
                if request.trace is not None and isinstance(one, Round):
                    request.trace.append(trace_entry(take_rows(one, row), request.rounds[-1]))
                updated[request] = None
                if request.done:
                    self._retire(request)
        return list(updated)

    def _account(self, work: _InFlight, result: Emitted | Round) -> None:
        now = time.perf_counter()
        seconds, self._last_result_at = now - max(work.queued_at, self._last_result_at), now
        if work.shape is None or isinstance(result, Emitted):
            self.stats.prefill_seconds += seconds
            return
        self.stats.decode_seconds += seconds
        counts = result.emitted.count
        if counts.any():
            rounds, row_rounds, tokens = int(counts.any(axis=1).sum()), int((counts > 0).sum()), int(counts.sum())
            call = Call(now - self._made_at, sum(map(bool, work.rows)), work.shape, rounds, row_rounds, tokens, seconds)
            self.stats.calls.append(call)
            self.policy.record(call)

    def _retire(self, request: Request) -> None:
        self._slots = [None if held is request else held for held in self._slots]
        if self._prefilling and self._prefilling[0] is request:
            self._prefilling = None
        self.stats.add(request)


def default_policy(decoder: Decoder, config: EngineConfig) -> Policy:
    require(
        decoder.shape != PLAIN or not (config.adaptive or config.speculate_up_to),
        "adaptive and speculate_up_to need a drafter other than 'none'.",
    )
    return Bandit.below(decoder.shape) if config.adaptive else Fixed(decoder.shape, config.speculate_up_to)


def encode(target: Model, prompt: PromptLike) -> list[int]:
    try:
        if isinstance(prompt, str) or any(isinstance(item, dict) for item in prompt):
            return target.tokenizer.encode_chat(prompt)  # type: ignore[arg-type]
        return [operator.index(token) for token in prompt]  # type: ignore[arg-type]
    except (TypeError, KeyError):
        raise JspecError("A prompt is a string, a list of {role, content} messages, or a list of token ids.") from None


def check_request(target: Model, ids: Sequence[int], settings: Settings, max_length: int, name: str) -> None:
    check_prompt(ids, settings, target.vocab_size, max_length, name)
    if settings.stop:
        hidden = target.origin.require_tokenizer("a stop string").special_tokens
        for stop, token in itertools.product(settings.stop, hidden):
            if token in stop and hidden[token] not in (settings.end_tokens or target.end_tokens):
                advice = f"To stop at it, add {hidden[token]} to end_tokens."
                warn(
                    f"The stop string {stop!r} has the special token {token!r}, which text never shows. {advice}",
                    once=True,
                )


def _rounds_in(log: Round) -> list[Round]:
    return [take_rows(log, index) for index in range(int(log.emitted.count.any(axis=1).sum()))]


def _structure(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
