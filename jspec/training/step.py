"""One optimiser step, as a pure function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record
from jspec.common.sharding import constrain, place, scatter
from jspec.heads.head import Head
from jspec.models.model import Model
from jspec.models.weights import cast
from jspec.training.features import compute_features
from jspec.training.objectives import MEASURES, Objective, Pass
from jspec.training.packing import Rows
from jspec.training.unroll import SpanAttention


class Learned(Record):
    """What a checkpoint holds. The weights are float32 whatever the dtype of the computation."""

    params: Any
    optimizer: Any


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
    ids = head.token_ids() if columns is None else head.token_ids()[columns]
    dtype, target_rows = target.dtype, target.output_head.weight[...][ids]
    column_of = jnp.full(target.vocab_size, -1).at[ids].set(jnp.arange(len(ids)))
    measure = MEASURES[head.trains_on](objective, rows, SpanAttention(target.mesh, objective.kernel))

    @jax.named_scope("draft")
    def objective_of(params: Any, rows: Rows, features: Float[Array, "B T F"], key: Array) -> tuple[Array, Array]:
        current = with_params(head, constrain(cast(params, dtype), target.mesh))  # Gathered, once they are narrow.
        if columns is not None:
            current.narrow(columns)
        taps, hidden = jnp.split(features.astype(dtype), [features.shape[-1] - target.hidden_size], axis=-1)
        if objective.input_noise:
            taps += objective.input_noise * jax.random.uniform(key, taps.shape, dtype, -1, 1)
        return measure(current, Pass(rows, taps, hidden, column_of[rows.tokens], target_rows, key))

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
