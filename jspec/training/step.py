"""One optimiser step, as a pure function."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record
from jspec.common.sharding import DATA, MODEL, constrain, place, scatter
from jspec.heads.head import Fixed, Head
from jspec.models.outline import Outline
from jspec.models.weights import cast
from jspec.training.features import compute_features
from jspec.training.objectives import Objective, Pass, loss_weights, sums_on_anchors, sums_on_blocks
from jspec.training.packing import Rows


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
    learned: Learned, head: Head, target: Outline, rows: Rows, features: Array | None, key: Array, objective: Objective,
    columns: Int[Array, "C"] | None = None, offsets: Float[Array, "C"] | None = None,
) -> tuple[Learned, dict[str, Array]]:  # fmt: skip
    """`head` gives the structure and the frozen arrays. With no `features` the target computes them.

    `columns` narrows the draft vocabulary for this step, and the loss sees their logits with `offsets` added.
    """
    ids = head.token_ids() if columns is None else head.token_ids()[columns]
    dtype, mesh, sums_of = target.dtype, target.mesh, sums_on_blocks if head.trains_on == "blocks" else sums_on_anchors
    column_of = jnp.full(target.vocab_size, -1).at[ids].set(jnp.arange(len(ids)))
    weights, target_rows = loss_weights(objective, head, rows), target.output_head.weight[...][ids]
    params = constrain(cast(learned.params, dtype), mesh)  # Gathered, once they are narrow.

    @jax.named_scope("draft")
    def differentiate(one: Pass, params: Any, head: Head, target_rows: Array, weights: Array, sampled: Any) -> Any:
        columns, offsets = sampled

        def loss_of(params: Any) -> tuple[Array, Array]:
            current = with_params(head, params)
            if columns is not None:
                current.narrow(columns)
                current.vocabulary = nnx.data(Fixed(head.token_ids()[columns]))
            sums = sums_of(objective, current, one, target_rows, offsets)
            return (sums[:2] * weights).sum(), sums

        with _never_tf32(dtype):  # A user's head or loss may set no precision of its own.
            gradients, sums = jax.grad(loss_of, has_aux=True)(params)
        return sums, cast(gradients, jnp.float32)

    def one_pass(rows: Rows, features: Array | None, key: Array) -> Any:
        features = compute_features(target, rows, head.taps, objective.kernel) if features is None else features
        taps, hidden = jnp.split(features.astype(dtype), [features.shape[-1] - target.hidden_size], axis=-1)
        if objective.input_noise:
            taps += objective.input_noise * jax.random.uniform(key, taps.shape, dtype, -1, 1)
        luck = jax.random.uniform(jax.random.fold_in(key, 1), rows.tokens.shape)
        one = Pass(rows, taps, hidden, column_of[rows.tokens], luck)
        shared = params, head, target_rows, weights, (columns, offsets)
        sums, gradients = _summed_over_devices(differentiate, mesh, one, *shared)
        return sums, scatter(gradients, mesh)

    def add_pass(total: Any, inputs: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, one_pass(*inputs)), None

    if objective.accumulate == 1:
        sums, gradients = one_pass(rows, features, key)
    else:
        # Strided, so that each pass takes rows from every device that shares the batch.
        parts: Any = jax.tree.map(
            lambda x: x.reshape(-1, objective.accumulate, *x.shape[1:]).swapaxes(0, 1), (rows, features)
        )
        zeros = jnp.zeros((4, objective.unroll)), jax.tree.map(jnp.zeros_like, learned.params)
        (sums, gradients), _ = lax.scan(add_pass, zeros, (*parts, jax.random.split(key, objective.accumulate)))
    with jax.named_scope("optimizer"), _never_tf32(jnp.float32):  # Muon multiplies matrices.
        updates, optimizer = objective.optimizer.update(gradients, learned.optimizer, learned.params)
    right, labels = sums[2:]
    metrics = {
        "loss": (sums[:2] * weights).sum(),
        "accuracy": right / jnp.maximum(labels, 1),
        "gradient_norm": optax.tree.norm(gradients),
    }
    learned = Learned(optax.apply_updates(learned.params, updates), optimizer)
    return scatter(learned, mesh), constrain(metrics, mesh)


def _never_tf32(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def _summed_over_devices(function: Callable[..., Any], mesh: Mesh | None, one: Pass, *shared: Any) -> Any:
    """`function(one, *shared)`, with each device on its own rows of `one`, and the results added up.

    Left to itself, XLA cannot divide a loop over chunks of tokens, and has every device run all of them.
    """
    if mesh is None:
        return function(one, *shared)
    # Every device has the whole head, so those that share a target's weights can take different rows too.
    choices: tuple[tuple[str, ...], ...] = (DATA, MODEL), (DATA,), ()
    axes = next(axes for axes in choices if len(one.luck) % math.prod(mesh.shape[axis] for axis in axes) == 0)
    whole = PartitionSpec()
    return jax.shard_map(
        lambda one, shared: lax.psum(function(one, *shared), axes),
        mesh=mesh, in_specs=(PartitionSpec(axes), whole), out_specs=whole, check_vma=False,
    )(one, shared)  # fmt: skip
