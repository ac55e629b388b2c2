"""What the sources outside jspec share. Each gives the residual stream at some layers, before the final norm."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jspec.common.errors import require
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.core.settings import Settings
from jspec.hidden_states.source import TokenIds, states_identity
from jspec.models.outline import Outline

_BLOCK = 128  # Tokens go through the norm and the output layer in blocks, so that no length compiles anything new.


class OutsideSource:
    """A `Source` for a `target` whose layers run elsewhere. `layers` rise, and end with the target's last."""

    kind: ClassVar[str]

    def __init__(self, target: Outline, layers: Taps):
        self.target, self.layers = target, layers

    def streams(self, samples: Sequence[TokenIds]) -> Iterator[np.ndarray]:
        """For each sample in turn, the residual stream of all its tokens at each of `layers`: [T, layers, H]."""
        raise NotImplementedError

    def replies(self, prompts: Sequence[tuple[list[int], Settings]]) -> Iterator[list[int]]:
        """The target's greedy reply to each prompt in turn, with its end token."""
        raise NotImplementedError

    def require_samples(self, samples: Iterable[TokenIds]) -> None:
        """Refuse now, and not in the middle of a run, if it cannot give one of these."""

    def check_logits(self, ids: TokenIds) -> None:
        """If the source can say what follows these tokens, refuse it unless `logits` agree."""

    def identity(self) -> dict[str, Any]:
        return states_identity(self.target) | {"source": self.kind, "layers": self.layers}

    def read(self, samples: Sequence[TokenIds], taps: Taps) -> Iterator[np.ndarray]:
        for stream in self.streams([ids[:-1] for ids in samples]):
            columns = [
                self.final_states(stream) if tap == FINAL_TAP else stream[:, self.layers.index(tap)] for tap in taps
            ]
            yield np.hstack([column.astype(self.target.dtype) for column in columns])

    def final_states(self, stream: np.ndarray) -> np.ndarray:
        """[T, H], the last layer's output after the final norm."""
        return np.concatenate([*_in_blocks(_normed, self.target.norm, stream[:, -1].astype(self.target.dtype))])

    def logits(self, stream: np.ndarray) -> Iterator[np.ndarray]:
        """[V] after each token in turn."""
        for block in _in_blocks(_logits, self.target, self.final_states(stream)):
            yield from block

    def embedded(self, ids: np.ndarray) -> np.ndarray:
        """[T, H], what layer 0 is given, but for a constant factor in some families."""
        return np.asarray(self.target.embed(ids[None], np.arange(len(ids))[None])[0], np.float32)

    def checked(self, stream: np.ndarray, tokens: int, origin: Any) -> np.ndarray:
        """`stream`, unless it has the wrong shape or a value that is not finite."""
        wanted = tokens, len(self.layers), self.target.hidden_size
        require(
            stream.ndim == 3 and stream.shape[::2] == wanted[::2],
            f"The hidden states from {origin} have the shape {stream.shape}, and {self.target.origin.name} would give "
            f"{wanted}. Check that they are this target's.",
        )
        require(
            stream.shape == wanted,
            f"The hidden states from {origin} are of {stream.shape[1]} layers, and not of the {len(self.layers)} "
            f"layers {list(self.layers)}. Set hidden_states_layers to vLLM's eagle_aux_hidden_state_layer_ids.",
        )
        require(
            np.isfinite(stream).all(),
            f"The hidden states from {origin} hold infinities or NaN. If the target ran in float16, use bfloat16.",
        )
        return stream


def ended(reply: Sequence[int], settings: Settings) -> list[int] | None:
    """`reply` up to its first end token or its limit. None if it stops short of both."""
    limit = settings.max_new_tokens
    end = next((place for place, token in enumerate(reply[:limit], 1) if token in (settings.end_tokens or ())), limit)
    return [int(token) for token in reply[:end]] if end <= len(reply) else None


_normed = jax.jit(lambda norm, states: norm(states))
_logits = jax.jit(lambda target, states: target.logits(states))


def _in_blocks(function: Any, weights: Any, states: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(states), _BLOCK):
        block = states[start : start + _BLOCK]
        yield np.asarray(function(weights, np.pad(block, ((0, _BLOCK - len(block)), (0, 0)))))[: len(block)]
