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


def fuse_mlps(module: Any) -> Any:
    """Fuse a model's MLPs in place, one at a time, so that only one is ever held twice."""
    for owner in _owners(module, MLP):
        owner.mlp = FusedMLP(owner.mlp)
    return module


def separate_mlps(module: Any) -> Any:
    """Undo `fuse_mlps` in place. A head is trained and stored unfused, even one built from a target's layers."""
    for owner in _owners(module, FusedMLP):
        owner.mlp = owner.mlp.separated()
    return module


def _owners(module: nnx.Module, kind: type) -> list[Any]:
    return [owner for _, owner in nnx.iter_modules(module) if type(getattr(owner, "mlp", None)) is kind]
