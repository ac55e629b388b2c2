"""Continuous batching, as its callers see it: prompts in, text out, from any thread. `Runner` drives the device."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from jspec.common.console import announced, warn
from jspec.common.errors import JspecError, out_of_memory, require
from jspec.common.half_width import stored_like
from jspec.common.pytrees import as_pytree
from jspec.core.node_budget import check_room_for_roots
from jspec.core.protocols import Drafter
from jspec.core.sequences import fitted, length_limit
from jspec.core.settings import Settings, whole_number
from jspec.core.tree import PLAIN
from jspec.data.encoding import PromptLike
from jspec.data.prompt import Prompt, sample_count
from jspec.decode import Decoder, State
from jspec.engine.batch import Batch
from jspec.engine.config import EngineConfig
from jspec.engine.policy import Bandit, Fixed, Policy
from jspec.engine.prompting import check_request, next_turn_ids, turn_count
from jspec.engine.requests import Request, Sample
from jspec.engine.runner import OnFinish, Runner
from jspec.engine.sizing import plan_layout
from jspec.models.checkpoint import loaded
from jspec.models.target import Target

DEFAULT_LENGTH = 2048
_HANDOVER_SECONDS = 0.0005  # Long enough for a waiting thread to wake and take the lock.
Method = TypeVar("Method", bound=Callable[..., Any])


class _FairLock:
    """A re-entrant lock that gives way. Under a plain one, a thread that steps in a loop keeps all others out."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()

    def run(self, work: Callable[[], Any]) -> Any:
        """This is no context manager, since Ctrl-C inside a Python `__enter__` would leave the lock held."""
        thread = threading.get_ident()
        if self._waiting - {thread}:
            time.sleep(_HANDOVER_SECONDS)
        self._waiting.add(thread)
        try:
            with self._lock:
                self._waiting.discard(thread)
                return work()
        finally:
            self._waiting.discard(thread)


def _guarded(method: Method) -> Method:
    """Run an engine's method in one thread at a time, after mending whatever an interrupted call left half done."""

    @functools.wraps(method)
    def guarded(engine: "Engine", *arguments: Any, **keywords: Any) -> Any:
        def work() -> Any:
            with out_of_memory("decoding", engine._memory_advice):
                engine._runner.mend()
                return method(engine, *arguments, **keywords)

        return engine._lock.run(work)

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
        shared_prefix: Token ids with which many prompts begin. The engine finds such prefixes by itself, but only once
            it has seen two prompts part. This one is kept from the first.
        lengths: If they are known, the most tokens that each request will reach. The pool is then no larger than the
            longest of them need.
    """

    def __init__(
        self,
        decoder: Decoder,
        config: EngineConfig | None = None,
        policy: Policy | None = None,
        on_finish: OnFinish | None = None,
        shared_prefix: Sequence[int] = (),
        *,
        lengths: Sequence[int] = (),
    ):
        self.config = config = config or EngineConfig()
        require(
            decoder.mesh is None or not decoder.mesh.is_multi_process,
            "Only training runs on several hosts. Decode on one host's devices.",
        )
        self.policy = policy or default_policy(decoder, config)
        require(
            len(self.policy.shapes) == 1 or decoder.verifier.same_text,
            "With adaptive or speculate_up_to, timing chooses the tree, and this verifier's text depends on the "
            "tree. Use the verifier 'match'.",
        )
        check_room_for_roots(decoder.node_budget, config.batch_size or 1)
        self.max_length = length_limit(decoder.target.max_positions, self.config.max_length, DEFAULT_LENGTH)
        decoder = loaded(decoder)
        layout = plan_layout(decoder, config, self.max_length, self.policy.shapes, lengths)
        self._memory_advice = _memory_advice(
            batch_size=layout.batch_size, max_length=self.max_length, prefill_chunk=layout.chunk,
            nodes=decoder.shape.nodes, cache_tokens=layout.pools[0].pages * layout.page - layout.scratch,
        )  # fmt: skip
        self._runner = Runner(decoder, config, self.policy, layout, on_finish, shared_prefix)
        self.stats, self._scheduler, self._inbox = self._runner.stats, self._runner.scheduler, self._runner.inbox
        self._lock = _FairLock()
        self._ids = itertools.count()
        self.regain_memory()

    @property
    def decoder(self) -> Decoder:
        """The method of decoding, with its latest weights."""
        return self._runner.decoder

    @property
    def version(self) -> int:
        """That of its weights, which each token is marked with. It starts at 0, and `update_weights` moves it on."""
        return self._inbox.version

    def __repr__(self) -> str:
        return f"Engine({self.decoder!r}, {self._scheduler.running} running, {len(self._scheduler.waiting)} waiting)"

    def step(self) -> list[Request]:
        """Admit what fits, and run a few rounds.

        Returns:
            The requests that have gained tokens since `step` last returned, whichever call gave them those. One that
            `stream` or `generate` has seen to its end, or that was cancelled, is left out.
        """
        self._advance()
        return self._lock.run(self._inbox.take_updated)

    @_guarded
    def drain(self) -> list[Request]:
        """Wait for the work that the device has been given, and start no more. It returns what `step` would."""
        self._runner.read_results()
        return self._inbox.take_updated()

    @_guarded
    def _advance(self) -> None:
        self._runner.advance()

    def submit(
        self,
        prompt: PromptLike,
        settings: Settings | None = None,
        *,
        id: int | str | None = None,
        turn: int = 0,
        trace: bool = False,
        earlier: Sequence[Sample] = (),
        sample_index: int | None = None,
    ) -> Request:
        """Check a request for one reply, and queue it.

        Args:
            prompt: A user's message, a list of `{"role", "content"}` messages, token ids, or a `Prompt`.
            settings: Its sampling and stopping.
            id: With the seed and `turn`, it fixes the random numbers. The default is a `Prompt`'s own, and otherwise
                counts 0, 1, 2 and so on.
            turn: Which turn of a conversation this is, if `earlier` does not say.
            trace: Keep every round's tree in the request's `trace`.
            earlier: For a `Prompt` with several turns, the samples of those before this one. With none, the request is
                for its first turn.
            sample_index: Which of the prompt's samples this is. Each has its own random numbers. The default is that
                of `earlier`, or else a `Prompt`'s own, or else 0.

        Returns:
            The request. A bad one comes back finished, with `error` set.
        """
        waiting = len(self._scheduler.waiting)
        require(
            waiting < self.config.max_queue, f"The queue is full with {waiting} requests. Step, or raise max_queue."
        )
        request = self._checked(prompt, Settings() if settings is None else settings, id, turn, earlier, sample_index)
        if request.done:
            self._lock.run(lambda: self.stats.add(request))
        else:
            request.trace = [] if trace else None
            self._lock.run(lambda: self._scheduler.waiting.append(request))
        return request

    def _checked(
        self, prompt: PromptLike, settings: Settings, id: int | str | None, turn: int, earlier: Sequence[Sample],
        sample_index: int | None,
    ) -> Request:  # fmt: skip
        target, is_settings = self.decoder.target, isinstance(settings, Settings)
        own = (settings if is_settings else Settings()).ending_with(target.end_tokens)
        if id is None:
            id = prompt.id if isinstance(prompt, Prompt) else next(self._ids)
        if sample_index is None:
            sample_index = earlier[-1].sample_index if earlier else _own_index(prompt)
        request = Request(id, turn, [], own, 0, target.origin.tokenizer)
        try:
            require(is_settings, f"settings must be a jspec.Settings, not {type(settings).__name__}.")
            request.sample_index = whole_number("sample_index", sample_index)
            request.turn = whole_number("turn", turn) or len(earlier)
            require(
                request.turn == len(earlier) or not (earlier or isinstance(prompt, Prompt)),
                f"Turn {turn} needs the samples of the {turn} turns before it, as `earlier`.",
            )
            whole = next_turn_ids(target, prompt, earlier)
            request.prompt_ids = ids = fitted(whole, own, self.max_length)
            request.truncated = len(whole) - len(ids)
            check_request(target, ids, own, self.max_length, f"Prompt {request.id!r}")
            request.limit = min(own.max_new_tokens, self.max_length - len(ids))
            self._scheduler.check_fits(f"Prompt {request.id!r}", len(ids), request.limit)
        except JspecError as error:
            request.finish("error", str(error))
        return request

    @_guarded
    def cancel(self, request: Request) -> None:
        """End `request` now. It keeps the tokens that it has."""
        self._runner.cancel(request)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to return."""
        return self._scheduler.busy or bool(self._inbox.updated)

    def generate(
        self, prompts: Iterable[PromptLike], settings: Settings | Sequence[Settings] | None = None, *, samples: int = 1
    ) -> list[Sample]:  # fmt: skip
        """Run prompts to their ends. If that is interrupted, they are cancelled.

        Args:
            prompts: Each as `submit` takes it. Prompt i has the id i, unless it is a `Prompt` with its own, so in
                float32 the same call gives the same text.
            settings: One for all prompts, or one for each.
            samples: How many to draw for each prompt, each with its own random numbers. The first is the same whatever
                their number.

        Returns:
            The samples, prompt by prompt, and then by `sample_index`. A prompt with several turns gives one for each
            turn, which follows the target's own earlier replies.
        """
        require(
            not isinstance(prompts, str | Prompt | Mapping),
            "generate takes a list of prompts. Put a single one in a list.",
        )
        prompts = list(prompts)
        each = settings if isinstance(settings, Sequence) else [settings] * len(prompts)
        require(len(each) == len(prompts), f"There are {len(prompts)} prompts but {len(each)} settings.")
        indices = range(sample_count(samples))
        if len(indices) > 1 and not any(getattr(own, "temperature", 0) for own in each):
            warn("At temperature 0, the samples of a prompt are copies. Set a temperature.", once=True)
        # By the prompt's place and the sample's index, its turns so far.
        turns: dict[tuple[int, int], list[Sample]] = {
            (place, _own_index(prompt) + index): [] for place, prompt in enumerate(prompts) for index in indices
        }
        with announced(f"Compiling, and decoding {len(prompts)} prompts", quiet=self._runner.warm):
            while due := [key for key, own in turns.items() if len(own) < turn_count(prompts[key[0]])]:
                requests: list[Request] = []
                try:
                    for place, index in due:
                        while len(self._scheduler.waiting) >= self.config.max_queue:
                            self._advance()
                        id = None if isinstance(prompts[place], Prompt) else place
                        asked, earlier = (prompts[place], each[place]), turns[place, index]
                        requests.append(self.submit(*asked, id=id, earlier=earlier, sample_index=index))
                    for (place, index), request in zip(due, requests, strict=True):
                        while not request.done:
                            self._advance()
                        turns[place, index].append(request.sample(getattr(prompts[place], "category", None)))
                finally:
                    self._withdraw(requests)
        self._runner.warm = True
        return [sample for own in turns.values() for sample in own]

    @_guarded
    def _withdraw(self, requests: list[Request]) -> None:
        """Leave nothing behind of requests that the caller never held."""
        with contextlib.ExitStack() as stack:  # It cancels the others too, if `on_finish` raises for one.
            for request in reversed(requests):
                self._inbox.updated.pop(request, None)
                if not request.done:
                    stack.callback(self.cancel, request)

    def stream(self, request: Request | PromptLike, settings: Settings | None = None) -> Iterator[str]:
        """Step the engine, and yield the text of `request` piece by piece. Other requests advance too.

        A prompt in its place is submitted with `settings`, and cancelled if the stream is closed before its end.
        """
        if not isinstance(request, Request):
            request = self.submit(request, settings)
            try:
                yield from self.stream(request)
            finally:
                self._withdraw([request])
            return
        require(settings is None, "A request has its settings already. Give them to submit.")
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
            self._advance() if self._runner.warm else self._runner.advance_while_cold()
        if request.done:
            self._inbox.updated.pop(request, None)
        return request.text_by_token[sent:], request.done

    @_guarded
    def warm_up(self) -> None:
        """Compile every program now, and on a GPU build its CUDA graphs, so that a run pays for neither."""
        self.flush()
        with announced("Compiling the round"), self._runner.compiling() as batch:
            batch.warm_up()

    @_guarded
    def flush(self) -> None:
        """Forget all cached state, shared prefixes too. Running requests keep their tokens, and prefill them again."""
        self._runner.flush()

    @_guarded
    def update_weights(
        self, *, target: Target | None = None, drafter: Drafter | None = None, version: int | None = None
    ) -> None:
        """Swap in a `target` or a `drafter` of the same structure, and flush. Tokens are then marked with `version`,
        such as your training step. The default is one more than the last.

        Nothing compiles, except once on a CPU, when weights that were stored at half width no longer fit bfloat16.
        """
        version = self.version + 1 if version is None else whole_number("version", version)
        decoder = self.decoder
        for name, new in (("target", loaded(target)), ("drafter", drafter)):
            if new is not None:
                new = stored_like(as_pytree(new), getattr(decoder, name))
                require(
                    new is not None,
                    f"The new {name} differs from the old in structure, shape or dtype. Build a new engine for it.",
                )
                decoder = decoder.replace(**{name: new})
        self._runner.use(decoder, version)

    @_guarded
    def release_memory(self) -> None:
        """Flush, and free the caches, for instance to train. The next step allocates them again."""
        self._runner.read_results()
        self._runner.start_afresh()

    @_guarded
    def regain_memory(self) -> Batch:
        """Allocate the caches now, if they were released. It returns them, for jspec's own use."""
        return self._runner.allocated()


def prefilled(
    decoder: Decoder, config: EngineConfig, prompts: Sequence[list[int]], settings: Settings, rounds: int
) -> State:
    """A batch as an engine holds it, in a pool of pages, that is ready for this many `rounds` of `step`."""
    tokens = rounds * (decoder.shape.levels + 1)
    config = replace(config, adaptive=False, speculate_up_to=None)
    engine = Engine(decoder, config, lengths=[len(prompt) + settings.max_new_tokens for prompt in prompts])
    for prompt in prompts:
        engine.submit(prompt, settings)
    return engine._runner.hand_over(tokens)


def default_policy(decoder: Decoder, config: EngineConfig) -> Policy:
    require(
        decoder.shape != PLAIN or not (config.adaptive or config.speculate_up_to),
        "adaptive and speculate_up_to need a drafter other than 'none'.",
    )
    return Bandit.below(decoder.shape) if config.adaptive else Fixed(decoder.shape, config.speculate_up_to)


def _own_index(prompt: PromptLike) -> int:
    return prompt.sample_index if isinstance(prompt, Prompt) else 0


def _memory_advice(**options: int) -> str:
    """Names those of the `options` that can still be lowered."""
    return f"Lower {' or '.join(f'{name} (now {value})' for name, value in options.items() if value > 1)}."
