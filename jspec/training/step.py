"""One optimiser step, as a pure function."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, pick
from jspec.common.sharding import constrain, place, scatter
from jspec.heads.head import Borrowed, Head
from jspec.models.layers import Embedding
from jspec.models.model import Model
from jspec.models.weights import cast
from jspec.training.features import compute_features
from jspec.training.losses import Loss
from jspec.training.packing import Rows, anchor_mask
from jspec.training.unroll import label_mask, predict, span_attention_on, step_losses
from pallas_kernels.back_ends import Kernel


class Learned(Record):
    """What a checkpoint holds. The weights are float32 whatever the dtype of the computation."""

    params: Any
    optimizer: Any


@dataclass(frozen=True)
class Objective:
    optimizer: optax.GradientTransformation
    loss: Loss
    unroll: int
    unroll_decay: float = 0.8
    input_noise: float = 0.0
    accumulate: int = 1
    remat: bool = False
    queries: int | None = None  # The most tokens in a row that `anchor_mask` marks. The default is the whole row.
    kernel: Kernel = "xla"


def trainable(head: Head) -> Any:
    return cast(nnx.state(head, nnx.Param), jnp.float32)


def with_params(head: Head, params: Any) -> Head:
    return nnx.merge(nnx.graphdef(head), params, nnx.state(head, nnx.Not(nnx.Param)), copy=True)


def without_params(head: Head) -> Head:
    """Its structure and frozen arrays, so that no device holds a second copy of the weights."""
    return with_params(head, jax.tree.map(lambda _: jnp.zeros(0), nnx.state(head, nnx.Param)))


def start_learning(head: Head, optimizer: optax.GradientTransformation, mesh: Mesh | None = None) -> Learned:
    """New arrays, scattered over the mesh. `train_step` uses them up, so they share nothing with `head`."""

    def start(params: Any) -> Learned:
        return scatter(jax.tree.map(jnp.copy, Learned(params, optimizer.init(params))), mesh)

    return jax.jit(start)(place(trainable(head), mesh))


@partial(jax.jit, static_argnames="objective", donate_argnames="learned")
def train_step(
    learned: Learned, head: Head, target: Model, rows: Rows, features: Array | None, key: Array, objective: Objective,
    columns: Int[Array, "C"] | None = None,
) -> tuple[Learned, dict[str, Array]]:  # fmt: skip
    """`head` gives the structure and the frozen arrays. With no `features` the target computes them.

    `columns` narrows the draft vocabulary for this step.
    """
    narrowed: Any = slice(None) if columns is None else columns
    dtype, target_rows = target.dtype, target.output_head.weight[...][head.token_ids()[narrowed]]
    labels = jnp.maximum(label_mask(rows, objective.unroll).sum(axis=(1, 2)), 1)
    weights = objective.unroll_decay ** jnp.arange(objective.unroll)
    spans = span_attention_on(target.mesh, objective.kernel)

    @jax.named_scope("draft")
    def objective_of(params: Any, rows: Rows, features: Float[Array, "B T F"], key: Array) -> tuple[Array, Array]:
        current = with_params(head, constrain(cast(params, dtype), target.mesh))  # Gathered, once they are narrow.
        current.lm_head = Embedding(Borrowed(current.lm_head.weight[...][narrowed]))
        taps, hidden = jnp.split(features.astype(dtype), [features.shape[-1] - target.hidden_size], axis=-1)
        if objective.input_noise:
            taps += objective.input_noise * jax.random.uniform(key, taps.shape, dtype, -1, 1)
        places = jnp.argsort(~anchor_mask(rows.supervised, objective.unroll), axis=1, stable=True)[
            :, : objective.queries
        ]
        outputs = predict(current, rows, taps, objective.unroll, places, spans, objective.remat)
        mask = pick(label_mask(rows, objective.unroll).transpose(1, 2, 0), places).transpose(2, 0, 1)
        losses, right = step_losses(current, objective.loss, outputs, mask, pick(hidden, places), target_rows)
        return (losses / labels) @ weights / weights.sum(), right / labels

    def one_pass(rows: Rows, features: Array | None, key: Array) -> Any:
        features = compute_features(target, rows, head.taps, objective.kernel) if features is None else features
        measured, gradients = jax.value_and_grad(objective_of, has_aux=True)(learned.params, rows, features, key)
        return measured, scatter(gradients, target.mesh)

    def add_pass(total: Any, inputs: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, one_pass(*inputs)), None

    if objective.accumulate == 1:
        (loss, accuracy), gradients = one_pass(rows, features, key)
    else:
        # Strided, so that each pass takes rows from every device that shares the batch.
        parts: Any = jax.tree.map(
            lambda x: x.reshape(-1, objective.accumulate, *x.shape[1:]).swapaxes(0, 1), (rows, features)
        )
        zeros = (jnp.zeros(()), jnp.zeros(objective.unroll)), jax.tree.map(jnp.zeros_like, learned.params)
        ((loss, accuracy), gradients), _ = lax.scan(
            add_pass,
            zeros,
            (*parts, jax.random.split(key, objective.accumulate)),
        )
    with jax.named_scope("optimizer"):
        updates, optimizer = objective.optimizer.update(gradients, learned.optimizer, learned.params)
    metrics = {"loss": loss, "accuracy": accuracy, "gradient_norm": optax.tree.norm(gradients)}
    learned = Learned(optax.apply_updates(learned.params, updates), optimizer)
    return scatter(learned, target.mesh), constrain(metrics, target.mesh)
