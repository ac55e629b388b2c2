"""An MLP whose gate and up weights are one array, so that a single product serves both."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jspec.models.parts import MLP, Linear, project


class FusedMLP(nnx.Module):
    """The halves lie along a new first axis, so a mesh splits each as it split the separate weights."""

    def __init__(self, mlp: MLP):
        def stacked(gate: Any, up: Any) -> nnx.Param:
            return nnx.Param(jnp.stack([gate[...], up[...]]))

        self.gate_up_weight = stacked(mlp.gate_proj.weight, mlp.up_proj.weight)
        self.gate_up_bias = None if mlp.gate_proj.bias is None else stacked(mlp.gate_proj.bias, mlp.up_proj.bias)
        self.down_proj, self.activation = mlp.down_proj, mlp.activation

    def __call__(self, x: Array) -> Array:
        both = project(x, self.gate_up_weight[...])
        both = both if self.gate_up_bias is None else both + self.gate_up_bias[...]
        return self.down_proj(self.activation(both[..., 0, :]) * both[..., 1, :])

    def separated(self) -> MLP:
        """The same MLP with its tensors as checkpoints name and store them."""
        return _MLPOf(_LinearOf(self, 0), _LinearOf(self, 1), self.down_proj, self.activation)


class _LinearOf(Linear):
    def __init__(self, fused: FusedMLP, half: int):
        self.weight = nnx.Param(fused.gate_up_weight[half])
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
