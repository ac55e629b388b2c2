"""What layers are made of: products, embeddings, norms and the MLP. Attributes are named as checkpoints name them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.half_width import Weight, stored
from jspec.models.plans import LayerConfig, LayerPlan
from pallas_kernels import native
from pallas_kernels.common import on_cpu, precision_for
from pallas_kernels.half_width import is_half, widen
from pallas_kernels.product import product
from pallas_kernels.tokenwise import rms_norm, swiglu

_FEW_ROWS = 128  # Up to this many, a product takes the time that reading its weights does.


# These two are jitted so that a deep model traces each once, which saves seconds at every start.
@jax.jit
def project(x: Float[Array, "*B in"], weight: Float[Array, "*out in"]) -> Array:
    """`x @ weight.T`, in the form that is fastest on this platform. `weight` may be as it is `stored`."""
    x, rows = x.astype(jnp.float32 if is_half(weight) else weight.dtype), math.prod(x.shape[:-1])
    if native.can_run(x, weight):
        return product(x, weight)
    weight = widen(weight)
    if on_cpu() and weight.ndim > 2:  # A CPU would copy stacked weights at every call.
        return project(x, weight.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], *weight.shape[:-1])
    if on_cpu() and 1 < rows <= _FEW_ROWS:
        # With the weights on the left a CPU passes 8 tokens in 1.5 times the time of one, not 3
        # times, which is what makes a tree pay. The barriers stop XLA from swapping the operands back.
        columns = lax.optimization_barrier(x.reshape(rows, -1).T)
        result = lax.optimization_barrier(jnp.dot(weight, columns, precision=precision_for(x.dtype)))
        return result.T.reshape(*x.shape[:-1], -1)
    return jnp.tensordot(x, weight, (-1, -1), precision=precision_for(x.dtype))


@partial(jax.jit, static_argnums=(1, 2))
def _random_matrix(key: Array, outputs: int, inputs: int) -> Array:
    return jax.random.uniform(key, (outputs, inputs), minval=-(inputs**-0.5), maxval=inputs**-0.5)


class Wide(nnx.Variable):
    """Weights that stay in float32 whatever the model's dtype, since bfloat16 is too coarse for them. Not trained."""


class Linear(nnx.Module):
    """A matrix product, with `weight` [outputs, inputs] and perhaps `bias` [outputs]. Write to them as `weight[...]
    = values`.

    Args:
        inputs: The size of its input.
        outputs: The size of its output.
        rngs: For the first weights, which are uniform within 1 / sqrt(inputs).
        bias: Whether it has a bias, which starts at 0.
    """

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False):
        self.weight = Weight(_random_matrix(rngs.params(), outputs, inputs))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Array) -> Array:
        """[..., outputs], from `x` [..., inputs]."""
        y = project(x, stored(self.weight))
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    """A table with one row for each token, read by index or, as an output layer, by product.

    Args:
        weight: [V, H], as an `nnx.Param`.
    """

    def __init__(self, weight: nnx.Variable):
        self.weight = weight

    @classmethod
    def random(cls, tokens: int, size: int, rngs: nnx.Rngs) -> "Embedding":
        """A random table of `tokens` rows of `size`, drawn from `rngs`."""
        return cls(Weight(jax.random.normal(rngs.params(), (tokens, size)) * size**-0.5))

    def __call__(self, tokens: Int[Array, "*B"]) -> Float[Array, "*B H"]:
        """[..., H], the rows of `tokens` [...]."""
        # Two models may pad one vocabulary differently, so an id can lie past the last row.
        return widen(jnp.take(stored(self.weight), tokens, axis=0, mode="clip"))

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        """Float32 logits [..., V], from `hidden` [..., H]."""
        return project(hidden, stored(self.weight)).astype(jnp.float32)


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation (Zhang and Sennrich, 2019, arXiv:1910.07467), with a learned `weight` [size].

    Args:
        size: That of the last axis.
        eps: Added to the mean square.
    """

    def __init__(self, size: int, eps: float):
        self.weight = nnx.Param(jnp.ones(size))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        """`x` [..., size], normalised."""
        return rms_norm(x, self.weight[...], self.eps)

    def gain(self) -> Array:
        """[size], what the normalised input is multiplied by."""
        return self.weight[...]


class OffsetNorm(RMSNorm):
    """It multiplies by 1 + weight, in float32."""

    def __init__(self, size: int, eps: float):
        self.weight, self.eps = nnx.Param(jnp.zeros(size)), eps

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.gain(), self.eps).astype(self.weight.dtype)

    def gain(self) -> Array:
        return 1 + self.weight[...].astype(jnp.float32)


def norm_for(plan: LayerPlan, size: int | None = None) -> RMSNorm:
    return (OffsetNorm if plan.offset_norms else RMSNorm)(size or plan.sizes.hidden_size, plan.sizes.norm_eps)


class MLP(nnx.Module):
    """A gated MLP (SwiGLU; Shazeer, 2020, arXiv:2002.05202).

    Args:
        config: Its sizes.
        rngs: For the first weights.
        activation: The gate's function.
    """

    def __init__(self, config: LayerConfig, rngs: nnx.Rngs, activation: Callable[[Array], Array] = jax.nn.silu):
        self.activation = activation
        self.gate_proj = Linear(config.hidden_size, config.mlp_size, rngs, config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, config.mlp_size, rngs, config.mlp_bias)
        self.down_proj = Linear(config.mlp_size, config.hidden_size, rngs, config.mlp_bias)

    def __call__(self, x: Array) -> Array:
        """[..., H], from `x` [..., H]."""
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class FusedMLP(nnx.Module):
    """An MLP whose gate and up weights are one array, so that a single product serves both.

    They lie along a new first axis, so a mesh splits each as it would split the separate weights.
    """

    def __init__(self, mlp: MLP):
        def stacked(gate: Any, up: Any) -> Weight:
            return Weight(jnp.stack([gate[...], up[...]]))

        self.gate_up_weight = stacked(mlp.gate_proj.weight, mlp.up_proj.weight)
        self.gate_up_bias = None if mlp.gate_proj.bias is None else stacked(mlp.gate_proj.bias, mlp.up_proj.bias)
        self.down_proj, self.activation = mlp.down_proj, mlp.activation

    def __call__(self, x: Array) -> Array:
        both = project(x, stored(self.gate_up_weight))
        both = both if self.gate_up_bias is None else both + self.gate_up_bias[...]
        if self.activation is jax.nn.silu:
            return self.down_proj(swiglu(both))
        return self.down_proj(self.activation(both[..., 0, :]) * both[..., 1, :])

    def separated(self) -> MLP:
        """The same MLP with its tensors as checkpoints name and store them."""
        return _MLPOf(_LinearOf(self, 0), _LinearOf(self, 1), self.down_proj, self.activation)


class _LinearOf(Linear):
    def __init__(self, fused: FusedMLP, half: int):
        self.weight = Weight(stored(fused.gate_up_weight)[half])
        self.bias = None if fused.gate_up_bias is None else nnx.Param(fused.gate_up_bias[half])


class _MLPOf(MLP):
    def __init__(self, gate: Linear, up: Linear, down: Linear, activation: Callable[[Array], Array]):
        self.gate_proj, self.up_proj, self.down_proj, self.activation = gate, up, down, activation


def separate_mlps(head: Any) -> Any:
    """Unfuse, in place, any MLP that a head took from a target, since a head is trained and stored unfused."""
    modules: list[Any] = [module for _, module in nnx.iter_modules(head)]
    for layer in modules:
        if isinstance(getattr(layer, "mlp", None), FusedMLP):
            layer.mlp = layer.mlp.separated()
    return head
