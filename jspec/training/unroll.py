"""Training-time test: unroll the head on its own outputs, as it will run when it drafts.

At unroll step s, row i reads its previous output and token i + 1 + s, at position i + s. Its label is
the target's distribution at position i + 1 + s, which is over token i + 2 + s.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.attention import Attend, TreePass
from jspec.common.errors import require
from jspec.common.pytrees import pick
from jspec.common.sharding import per_shard
from jspec.heads.head import Anchors, Head
from jspec.models.layers import project
from jspec.training.chunks import chunk_count, copies_of, mapped_in_chunks
from jspec.training.losses import Prediction
from jspec.training.packing import Rows
from pallas_kernels.back_ends import Kernel
from pallas_kernels.span_attention import span_attention

History = dict[int, list[tuple[Array, Array]]]  # Each layer's keys and values from each unroll step.


@dataclass
class UnrolledAttention(Attend):
    """Causal attention to its sample's keys from step 0 and, under the same softmax, to a query's own later keys.

    With no history it is plain causal attention within each packed sample.
    """

    rows: Rows
    kernel: Kernel
    places: Int[Array, "B Q"] | None = None  # Where the queries lie in `rows`. The default is everywhere.
    history: History = field(default_factory=dict)
    adds_keys: bool = True  # False if `history` holds this pass's keys already.
    windows: tuple[int, ...] = ()  # A target's, for a pass with no history.
    mesh: Mesh | None = None  # A target's. A head's pass is already traced for one device.

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array, sinks: Array | None = None) -> Array:
        if self.adds_keys and keys is not None:  # A layer with none reads those of `layer`.
            self.history = {**self.history, layer: [*self.history.get(layer, []), (keys, values)]}
        (first_keys, first_values), *later = self.history[layer]
        (batch, length, _, size), kv_heads = queries.shape, first_keys.shape[2]
        last = jnp.broadcast_to(jnp.arange(length), (batch, length)) if self.places is None else self.places
        first = last - pick(self.rows.positions, last)
        if self.windows and self.windows[layer]:
            first = jnp.maximum(first, last + 1 - self.windows[layer])
        grouped = queries.reshape(batch, length, kv_heads, -1, size).swapaxes(1, 2) * size**-0.5
        attend = per_shard(lambda *own: span_attention(*own, self.kernel), self.mesh, (1, 1, 1, None, None), (1, 1))
        mixed, lse = attend(
            grouped.reshape(batch, kv_heads, -1, size), first_keys.swapaxes(1, 2), first_values.swapaxes(1, 2),
            *(jnp.repeat(bound, grouped.shape[3], axis=1) for bound in (first, last)),
        )  # fmt: skip
        own = [(grouped * _heads_first(keys)).sum(axis=-1, dtype=jnp.float32) for keys, _ in later]
        parts = [mixed.reshape(*grouped.shape[:-1], -1), *(_heads_first(values) for _, values in later)]
        if sinks is not None:
            own.append(jnp.broadcast_to(sinks.reshape(batch, kv_heads, 1, -1), grouped.shape[:-1]))
            parts.append(jnp.zeros(()))
        weights = jax.nn.softmax(jnp.stack([lse.reshape(grouped.shape[:-1]), *own]), axis=0)[..., None]
        mixed = jnp.asarray(sum(weight * part for weight, part in zip(weights, parts, strict=True)))
        return mixed.swapaxes(1, 2).reshape(*queries.shape[:-1], -1).astype(queries.dtype)

    def mix(self, layer: int, over_tree: TreePass, over_packed_rows: Callable[[], Array]) -> Array:
        is_unrolled = self.places is not None  # Each query then follows its own outputs, which neither pass can do.
        return super().mix(layer, over_tree, over_packed_rows) if is_unrolled else over_packed_rows()

    @property
    def devices(self) -> tuple[Kernel, Mesh | None]:
        return self.kernel, self.mesh


def _heads_first(array: Float[Array, "B T Hkv D"]) -> Float[Array, "B Hkv T 1 D"]:
    return array.swapaxes(1, 2)[:, :, :, None]


def context_of(head: Head, rows: Rows, fused: Array, kernel: Kernel) -> History:
    """The keys and values of the head's pass over all tokens. XLA drops that pass's attention and MLP."""
    context = UnrolledAttention(rows, kernel)
    head(jnp.roll(rows.tokens, -1, axis=1), fused, rows.positions, context)
    return context.history


def unroll(
    head: Head, rows: Rows, features: Array, steps: int, places: Int[Array, "B Q"], kernel: Kernel,
    remat: bool = False,
) -> Float[Array, "steps B Q H"]:  # fmt: skip
    """The head's outputs for the tokens at `places`, after each step."""
    hidden = head.fuse(features)

    def one_step(head: Head, hidden: Array, history: History, step: int) -> tuple[Array, History]:
        attend = UnrolledAttention(rows, kernel, places, history, adds_keys=step > 0)
        tokens = pick(jnp.roll(rows.tokens, -1 - step, axis=1), places)
        return head(tokens, hidden, pick(rows.positions, places) + step, attend), attend.history

    run, copy = jax.checkpoint(one_step, static_argnums=3) if remat else one_step, copies_of(head)
    hidden, history, outputs = pick(hidden, places), context_of(head, rows, hidden, kernel), []
    for step in range(steps):
        hidden, history = run(copy(), hidden, history, step)
        outputs.append(hidden)
    return jnp.stack(outputs)


def unroll_over_target(
    head: Any, rows: Rows, features: Array, steps: int, places: Int[Array, "B Q"], kernel: Kernel, remat: bool = False
) -> Float[Array, "steps B Q H"]:
    """`unroll` for an assistant: every step attends to the target's keys up to its anchor, from that position."""
    history = {layer: [pair] for layer, pair in head.target_keys_and_values(features, rows.positions).items()}

    def one_step(head: Head, hidden: Array, history: History, tokens: Array) -> Array:
        return head(tokens, hidden, pick(rows.positions, places), attend(history=history))

    attend = partial(UnrolledAttention, rows, kernel, places, windows=head.target_windows)
    run, copy = jax.checkpoint(one_step) if remat else one_step, copies_of(head)
    states = [head.fuse(pick(features, places))]
    for step in range(steps):
        states.append(run(copy(), states[-1], history, pick(jnp.roll(rows.tokens, -1 - step, axis=1), places)))
    return jnp.stack(states[1:])


def predict(
    head: Head, rows: Rows, features: Array, steps: int, places: Int[Array, "B Q"], kernel: Kernel,
    remat: bool = False,
) -> Float[Array, "steps B Q H"]:  # fmt: skip
    """What the head predicts from the anchors at `places`, with each entry moved to the place of its label."""
    form: Any = unroll_over_target if head.trains_on == "target_keys" else unroll
    run = partial(form, rows=rows, features=features, steps=steps, places=places, kernel=kernel, remat=remat)
    tokens = jnp.stack([pick(jnp.roll(rows.tokens, -1 - step, axis=1), places) for step in range(steps)])
    outputs = head.predict(Anchors(pick(features, places), tokens, steps, run))
    wanted = (steps, *places.shape)
    require(outputs.shape[:3] == wanted, f"predict gave the shape {outputs.shape}, which must begin with {wanted}.")
    return jnp.stack([jnp.roll(output, 1 + step, axis=1) for step, output in enumerate(outputs)])


def label_mask(rows: Rows, steps: int) -> Bool[Array, "steps B T"]:
    """Labels that count: the token predicted is supervised, and the row that predicts it is in its sample."""
    predicts_supervised = jnp.roll(rows.supervised & (rows.positions > 0), -1, axis=1)
    return predicts_supervised & (rows.positions > jnp.arange(steps)[:, None, None])


def by_anchor(by_label: Array) -> Array:
    """[steps, B, Q, ...], with each entry moved back from the place of its label to that of its anchor."""
    return jnp.stack([jnp.roll(entries, -1 - step, axis=1) for step, entries in enumerate(by_label)])


def step_measures(
    head: Head, measure: Callable[[Prediction, Prediction], Float[Array, "M T"]], outputs: Float[Array, "steps B Q H"],
    target_hidden: Float[Array, "B Q H"], target_rows: Float[Array, "C H"], labels: Int[Array, "B Q"],
) -> Float[Array, "M steps B Q"]:  # fmt: skip
    """`measure(draft, target)` at each step and label. The logits are built for a few labels at a time."""

    def each(head: Head, outputs: Array, hidden: Array, labels: Array) -> Float[Array, "T steps M"]:
        target = Prediction(project(hidden, target_rows).astype(jnp.float32), hidden, labels)
        outputs = outputs.swapaxes(0, 1)
        logits = head.logits(outputs)  # One product for all steps, which reads the output rows once.
        return jnp.stack([measure(Prediction(*draft), target).T for draft in zip(logits, outputs, strict=True)], axis=1)

    by_token = jnp.moveaxis(outputs, 0, 2), target_hidden, labels
    parts = tuple(array.reshape(labels.size, *array.shape[2:]) for array in by_token)
    found = mapped_in_chunks(each, head, parts, chunk_count(labels.size, len(outputs) * len(target_rows)))
    return found.T.reshape(-1, *outputs.shape[:3])
