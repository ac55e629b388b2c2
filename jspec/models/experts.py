"""A mixture of experts (Shazeer et al., 2017, arXiv:1701.06538), whose cost follows the experts that are used.

The tokens that chose an expert are packed into tiles, and each tile is multiplied by its expert's weights alone.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jspec.cache.attention import Attend
from jspec.common.half_width import Weight, stored
from jspec.common.sharding import DATA, MODEL, split
from jspec.models.parts import MLP, Linear, Wide
from jspec.models.plans import ExpertPlan, LayerConfig
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import on_cpu, power_of_2_from, precision_for
from pallas_kernels.grouped_product import grouped_product
from pallas_kernels.top_k import top


class Router(Linear):
    def __init__(self, hidden_size: int, plan: ExpertPlan, rngs: nnx.Rngs):
        super().__init__(hidden_size, plan.count, rngs, plan.bias)
        self.plan = plan
        self.e_score_correction_bias = Wide(jnp.zeros(plan.count)) if plan.scoring == "sigmoid" else None

    def choose(self, x: Float[Array, "B T H"]) -> tuple[Int[Array, "B T K"], Float[Array, "B T K"]]:
        """Each token's experts, and their weights."""
        plan = self.plan
        logits = jnp.matmul(x, self.weight[...].T, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
        logits = logits if self.bias is None else logits + self.bias[...]
        if self.e_score_correction_bias is None:
            scores, ranking = jax.nn.softmax(logits), logits
        else:
            scores = jax.nn.sigmoid(logits)
            ranking = self._in_best_groups(scores + self.e_score_correction_bias[...])
        chosen = top(lax.stop_gradient(ranking), plan.per_token)[1]
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        return chosen, plan.scale * (
            weights / (weights.sum(axis=-1, keepdims=True) + 1e-20) if plan.renormalise else weights
        )

    def _in_best_groups(self, ranking: Array) -> Array:
        """A group is as good as its best two experts."""
        if self.plan.groups == self.plan.groups_per_token:
            return ranking
        grouped = ranking.reshape(*ranking.shape[:-1], self.plan.groups, -1)
        best = top(top(grouped, 2)[0].sum(axis=-1), self.plan.groups_per_token)[1]
        is_kept = (best[..., None] == jnp.arange(self.plan.groups)).any(axis=-2)
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranking.shape)


class Experts(nnx.Module):
    """All experts' weights, [E, out, in]. In `gate_up_proj` the gate's rows come first."""

    def __init__(self, hidden_size: int, plan: ExpertPlan, rngs: nnx.Rngs):
        def matrices(outputs: int, inputs: int) -> Weight:
            bound = inputs**-0.5
            return Weight(jax.random.uniform(rngs.params(), (plan.count, outputs, inputs), minval=-bound, maxval=bound))

        self.gate_up_proj, self.down_proj = matrices(2 * plan.size, hidden_size), matrices(hidden_size, plan.size)
        self.gate_up_proj_bias = nnx.Param(jnp.zeros((plan.count, 2 * plan.size))) if plan.bias else None
        self.down_proj_bias = nnx.Param(jnp.zeros((plan.count, hidden_size))) if plan.bias else None

    def arrays(self) -> tuple[Array | None, ...]:
        variables = self.gate_up_proj, self.gate_up_proj_bias, self.down_proj, self.down_proj_bias
        return tuple(None if variable is None else stored(variable) for variable in variables)


class Mixture(nnx.Module):
    def __init__(self, sizes: LayerConfig, plan: ExpertPlan, index: int, rngs: nnx.Rngs):
        self.plan, self.index = plan, index
        self.gate, self.experts = Router(sizes.hidden_size, plan, rngs), Experts(sizes.hidden_size, plan, rngs)
        self.shared_expert = MLP(replace(sizes, mlp_size=plan.shared_size), rngs) if plan.shared_size else None
        self.shared_expert_gate = Linear(sizes.hidden_size, 1, rngs) if plan.shared_is_gated else None

    def __call__(self, x: Float[Array, "B T H"], attend: Attend, to_route: Array | None = None) -> Array:
        """`to_route` is what the router reads, if that is not `x`."""
        chosen, weights = self.gate.choose(x if to_route is None else to_route)
        is_chosen = attend.unpack(chosen)[..., None] == jnp.arange(self.plan.count)
        attend.note_experts(self.index, is_chosen.any(axis=(1, 2)))
        out = _on_mesh(self.plan, *attend.devices, x, chosen, weights, self.experts.arrays())
        if self.shared_expert is not None:
            shared = self.shared_expert(x)
            out += shared if self.shared_expert_gate is None else shared * jax.nn.sigmoid(self.shared_expert_gate(x))
        return out.astype(x.dtype)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _on_mesh(
    plan: ExpertPlan, kernel: Kernel, mesh: Mesh | None, x: Array, chosen: Array, weights: Array, arrays: Any
) -> Array:
    """Each device runs the experts that it holds, on its rows of the batch."""
    if mesh is None:
        return _through_experts(plan, kernel, x, chosen, weights, arrays)
    (rows,), (experts,) = split(mesh, x.shape, DATA), split(mesh, (plan.count,), MODEL)

    def on_device(x: Array, chosen: Array, weights: Array, arrays: Any) -> Array:
        first = lax.axis_index(MODEL) * len(arrays[0]) if experts else 0
        return _through_experts(plan, kernel, x, chosen - first, weights, arrays)[None]

    inputs = *[PartitionSpec(rows)] * 3, PartitionSpec(experts)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=inputs, out_specs=PartitionSpec(experts, rows), check_vma=False)
    return run(x, chosen, weights, arrays).sum(axis=0)


def _through_experts(plan: ExpertPlan, kernel: Kernel, x: Array, chosen: Array, weights: Array, arrays: Any) -> Array:
    """The weighted sum, in float32, over those of the `chosen` experts that are among `arrays`."""
    (gate_up, gate_up_bias, down, down_bias), tokens = arrays, x.reshape(-1, x.shape[-1])
    rows = _tile_rows(len(tokens), plan)
    places, experts, used = _tiling(chosen.reshape(len(tokens), -1), len(gate_up), rows)
    sources = jnp.zeros(len(experts) * rows, jnp.int32).at[places].set(jnp.arange(len(tokens))[:, None], mode="drop")

    def linear(tiles: Array, matrices: Array, biases: Array | None) -> Array:
        out = grouped_product(tiles, matrices, experts, used, kernel)
        return out if biases is None else out + biases[experts][:, None]

    gate, up = jnp.split(linear(tokens[sources.reshape(-1, rows)], gate_up, gate_up_bias), 2, axis=-1)
    if plan.clamp is None:
        inner = (jax.nn.gelu if plan.gelu else jax.nn.silu)(gate) * up
    else:
        limit, slope = plan.clamp
        gate = jnp.minimum(gate, limit)
        inner = gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)
    out = linear(inner, down, down_bias).reshape(len(sources), -1).at[places].get(mode="fill", fill_value=0)
    return (out.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=-2)


def _tile_rows(tokens: int, plan: ExpertPlan) -> int:
    """About twice an expert's share of the tokens, so that most need one tile and are read once."""
    ample = power_of_2_from(-(-2 * tokens * plan.per_token // plan.count))
    return min(tokens, max(ample, 4), 64) if on_cpu() else min(max(ample, 16), 64)


def _tiling(chosen: Int[Array, "T K"], count: int, rows: int) -> tuple[Int[Array, "T K"], Int[Array, "tiles"], Array]:
    """Each choice's row among all tiles, each tile's expert, and how many tiles are in use.

    A choice of an expert outside 0 to `count` - 1 gets a row past the end.
    """
    most = min(chosen.size, (chosen.size + count * (rows - 1)) // rows)
    is_choice = chosen[..., None] == jnp.arange(count)
    so_far = jnp.cumsum(is_choice.any(axis=1), axis=0, dtype=jnp.int32)  # [T, E]. No token chooses an expert twice.
    tiles = -(-so_far[-1] // rows)
    ends = jnp.cumsum(tiles)
    places = jnp.where(is_choice, ((ends - tiles) * rows + so_far - 1)[:, None], most * rows).min(axis=-1)
    return places, jnp.minimum((jnp.arange(most)[:, None] >= ends).sum(axis=1), count - 1), ends[-1]
