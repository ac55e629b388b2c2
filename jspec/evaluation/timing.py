"""Where a round's time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jspec import decode
from jspec.decode import Decoder, State

ROUNDS = 9


@partial(jax.jit, donate_argnums=2)
def _propose(decoder: Decoder, rest: State, drafter_state: Any) -> Any:
    return decode.propose(decoder, rest.replace(drafter=drafter_state))


@partial(jax.jit, donate_argnums=2)
def _verify(decoder: Decoder, sequences: Any, cache: Any, tree: Any) -> Any:
    logits, features, cache = decode.run_target(decoder, cache, tree)
    return cache, features, *decode.verify(decoder, sequences, tree, logits)


_gather = jax.jit(decode.gather, donate_argnums=0)
_observe = jax.jit(lambda drafter, state, commit: drafter.observe(state, commit), donate_argnums=1)


def round_seconds(decoder: Decoder, state: State) -> dict[str, float]:
    """The median seconds of each phase of a round, from a prefilled state, which is used up.

    The phases are compiled apart for this, so their sum is a little above a real round's time.
    """
    times = defaultdict(list)

    def timed(phase: str, function: Callable[..., Any], *args: Any) -> Any:
        call = function.lower(*args).compile()  # type: ignore[attr-defined]
        started = time.perf_counter()
        result = jax.block_until_ready(call(*args))
        times[phase].append(time.perf_counter() - started)
        return result

    sequences, cache, drafter_state = state.sequences, state.cache, state.drafter
    for _ in range(ROUNDS):
        tree, drafter_state = timed("propose", _propose, decoder, State(sequences, cache, None), drafter_state)
        cache, features, path, sequences, emitted = timed("verify", _verify, decoder, sequences, cache, tree)
        cache, commit = timed("gather", _gather, cache, tree, features, path, emitted.count, sequences.newest)
        drafter_state = timed("observe", _observe, decoder.drafter, drafter_state, commit)
    median = {phase: statistics.median(seconds) for phase, seconds in times.items()}
    return {"draft": median["propose"] + median["observe"], "verify": median["verify"], "gather": median["gather"]}
