"""The Gated DeltaNet mixer (Yang et al., 2025, arXiv:2412.06464), which runs a whole tree at once.

For one head, a token turns the state S into S' + k u^T, where S' = exp(g) S and u = beta (v - S'^T k). So the state
after a node is the state before the root, decayed, plus a decayed k u^T for each node on its path. Each u depends only
on those of its ancestors, which makes one triangular system. No node's state is ever formed.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.recurrent import RecurrentState
from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, pick
from jspec.common.sharding import DATA, MODEL
from jspec.models.mixer import Mixer
from jspec.models.parts import Linear, RMSNorm, Wide
from jspec.models.plans import LayerConfig

CHUNK = 64  # Tokens whose system is solved at once.
_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@dataclass(frozen=True)
class DeltaPlan:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # Of its convolution.
    attribute: ClassVar[str] = "linear_attn"

    def build(self, sizes: LayerConfig, index: int, rngs: nnx.Rngs) -> "DeltaNet":
        return DeltaNet(sizes, self, index, rngs)


class DeltaInputs(Record):
    """What a layer computes from each token, in float32, for each of its value heads."""

    queries: Float[Array, "B T heads K"]
    keys: Float[Array, "B T heads K"]
    values: Float[Array, "B T heads V"]
    log_decays: Float[Array, "B T heads"]  # g
    strengths: Float[Array, "B T heads"]  # beta


class Writes(Record):
    """What each node of a pass adds to the state. It is all that is needed to keep any path."""

    keys: Float[Array, "B N heads K"]
    updates: Float[Array, "B N heads V"]  # u
    path_decays: Float[Array, "B N heads"]  # The sum of g from the root to the node.


class DeltaState(RecurrentState):
    """`final` is S, [B, heads, K, V] in float32, and `scratch` is `Writes`."""

    mesh_axes: ClassVar = (DATA, MODEL)

    def after(self, count: Array) -> Array:
        return state_after(self.final, self.scratch, jnp.arange(self.scratch.keys.shape[1]) < count[:, None])

    def blank_scratch(self, slots: int) -> Writes:
        batch, heads, *sizes = self.final.shape
        return Writes(*(jnp.zeros((batch, slots, heads, *size)) for size in (sizes[:1], sizes[1:], ())))


class LatestInputs(RecurrentState):
    """`final` is the inputs of the last final tokens, [B, taps - 1, C], and `scratch` is each node's."""

    def after(self, count: Array) -> Array:
        latest = count[:, None] + jnp.arange(self.final.shape[1])
        return pick(jnp.concatenate([self.final, self.scratch], axis=1), latest)

    def blank_scratch(self, slots: int) -> Array:
        return jnp.zeros((len(self.final), slots, self.final.shape[2]), self.final.dtype)


class Convolution(Mixer):
    """The short causal convolution with which a recurrent mixer begins, whose passes call these. It gives float32."""

    def __init__(self, channels: int, taps: int, rngs: nnx.Rngs):
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (channels, 1, taps)) * taps**-0.5)

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> LatestInputs:
        channels, _, taps = self.weight.shape
        return LatestInputs(jnp.zeros((spec.batch, taps - 1, channels), dtype))

    def over_tree(
        self, x: Array, positions: Array, entry: LatestInputs, mask: Array, offset: Array
    ) -> tuple[Array, LatestInputs]:
        entry, past = entry.holding(x, mask, offset), entry.final.shape[1]
        on_path = jnp.pad(mask, ((0, 0), (0, 0), (past, 0)), constant_values=True)
        from_last = jnp.cumsum(on_path[..., ::-1], axis=-1)[..., ::-1]
        # The slots of each node's nearest ancestors, oldest first, and its own.
        slots = (from_last[..., None, :] >= jnp.arange(past + 1, 0, -1)[:, None]).sum(axis=-1) - 1
        return self._weighted(pick(jnp.concatenate([entry.final, entry.scratch], axis=1), slots)), entry

    def over_packed_rows(self, x: Array, positions: Array) -> Array:
        lags = range(self.weight.shape[2] - 1, -1, -1)
        shifted = jnp.stack([jnp.roll(x, lag, axis=1) for lag in lags], axis=2)
        return self._weighted(jnp.where((positions[..., None] >= jnp.array(lags))[..., None], shifted, 0))

    def _weighted(self, latest: Float[Array, "B T taps C"]) -> Float[Array, "B T C"]:
        return (latest.astype(jnp.float32) * self.weight[...][:, 0].T).sum(axis=2)


class DeltaNet(Mixer):
    def __init__(self, sizes: LayerConfig, plan: DeltaPlan, index: int, rngs: nnx.Rngs):
        self.plan, self.index = plan, index
        size, heads = sizes.hidden_size, plan.value_heads
        channels = 2 * plan.key_heads * plan.key_size + heads * plan.value_size  # Queries, keys and values.
        self.in_proj_qkv = Linear(size, channels, rngs)
        self.in_proj_z = Linear(size, heads * plan.value_size, rngs)
        self.in_proj_a, self.in_proj_b = Linear(size, heads, rngs), Linear(size, heads, rngs)
        self.conv1d = Convolution(channels, plan.taps, rngs)
        self.A_log, self.dt_bias = Wide(jnp.zeros(heads)), Wide(jnp.zeros(heads))
        self.norm = RMSNorm(plan.value_size, sizes.norm_eps)
        self.out_proj = Linear(heads * plan.value_size, size, rngs)

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> Any:
        shape = spec.batch, self.plan.value_heads, self.plan.key_size, self.plan.value_size
        return self.conv1d.new_entry(spec, dtype), DeltaState(jnp.zeros(shape, jnp.float32))

    def over_tree(self, x: Array, positions: Array, entry: Any, mask: Array, offset: Array) -> tuple[Array, Any]:
        latest, state = entry
        convolved, latest = self.conv1d.over_tree(self.in_proj_qkv(x), positions, latest, mask, offset)
        inputs, among_new, earlier = self._inputs(x, convolved), mask, None
        if state.scratch is not None:  # The tree is being grown, and its upper levels are there.
            among_new = jnp.take_along_axis(mask, offset[:, None, None] + jnp.arange(mask.shape[1]), axis=-1)
            earlier = state.scratch, mask & (jnp.arange(mask.shape[2]) < offset[:, None, None])
        read, writes = over_tree(state.final, inputs, among_new, earlier)
        return self._output(x, read), (latest, state.holding(writes, mask, offset))

    def over_packed_rows(self, x: Array, positions: Array) -> Array:
        convolved = self.conv1d.over_packed_rows(self.in_proj_qkv(x), positions)
        return self._output(x, over_packed_rows(self._inputs(x, convolved), positions))

    def _inputs(self, x: Array, convolved: Array) -> DeltaInputs:
        plan, width = self.plan, self.plan.key_heads * self.plan.key_size
        queries, keys, values = jnp.split(jax.nn.silu(convolved), [width, 2 * width], axis=-1)
        rates = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias[...])
        return DeltaInputs(
            self._unit_heads(queries) * plan.key_size**-0.5,
            self._unit_heads(keys),
            values.reshape(*x.shape[:2], plan.value_heads, -1),
            -jnp.exp(self.A_log[...]) * rates,
            jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)),
        )

    def _output(self, x: Array, read: Float[Array, "B T heads V"]) -> Float[Array, "B T H"]:
        normed = self.norm(read).reshape(*x.shape[:2], -1)
        return self.out_proj(normed * jax.nn.silu(self.in_proj_z(x).astype(jnp.float32)))

    def _unit_heads(self, flat: Array) -> Array:
        """Each of length 1, and repeated for the value heads that it serves."""
        heads = flat.reshape(*flat.shape[:2], self.plan.key_heads, -1)
        heads *= lax.rsqrt((heads * heads).sum(axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(heads, self.plan.value_heads // self.plan.key_heads, axis=2)


@jax.jit
def over_tree(
    state: Float[Array, "B heads K V"],
    inputs: DeltaInputs,
    mask: Bool[Array, "B T T"],
    earlier: tuple[Writes, Bool[Array, "B T N"]] | None = None,
) -> tuple[Float[Array, "B T heads V"], Writes]:
    """Each node's output. `mask` marks a node and its ancestors, which come before it.

    `earlier` has nodes of the same tree that an earlier pass ran, and says which are whose ancestors.
    """
    decays = _einsum("btn,bnh->bth", mask.astype(jnp.float32), inputs.log_decays)
    readers = jnp.stack([inputs.keys, inputs.queries])  # Both read the state, in one pass over it.
    if earlier is not None:
        writes, is_above = earlier
        nearest = jnp.where(is_above, jnp.arange(is_above.shape[-1]), -1).max(axis=-1)
        decays += jnp.where(nearest[..., None] >= 0, pick(writes.path_decays, nearest), 0)
    read = jnp.exp(decays)[..., None] * _einsum("rbthk,bhkv->rbthv", readers, state)
    if earlier is not None:
        overlaps = _overlaps(readers, decays, writes.keys, writes.path_decays, is_above)
        read += _einsum("rbhtn,bnhv->rbthv", overlaps, writes.updates)
    of_keys, of_queries = _overlaps(readers, decays, inputs.keys, decays, mask)
    strengths = inputs.strengths[..., None]
    coupling = jnp.tril(strengths.swapaxes(1, 2) * of_keys, -1)
    updates = _solve(coupling, (strengths * (inputs.values - read[0])).swapaxes(1, 2)).swapaxes(1, 2)
    return read[1] + _einsum("bhtn,bnhv->bthv", of_queries, updates), Writes(inputs.keys, updates, decays)


def _overlaps(readers: Array, decays: Array, keys: Array, key_decays: Array, mask: Array) -> Array:
    """[2, B, heads, T, N]: how much of node n's update each reader at node t gets."""
    between = decays.swapaxes(1, 2)[..., None] - key_decays.swapaxes(1, 2)[..., None, :]
    # Off the path this can be far above 0, so the mask comes before the exponential.
    return _einsum("rbthk,bnhk->rbhtn", readers, keys) * jnp.exp(jnp.where(mask[:, None], between, -jnp.inf))


def _solve(lower: Float[Array, "*B T T"], right: Float[Array, "*B T V"]) -> Float[Array, "*B T V"]:
    """x with x + `lower` x = `right`, by matrix products alone, since a CUDA graph cannot hold XLA's own solver."""
    solved = right[..., :0, :]
    for start in range(0, right.shape[-2], CHUNK):
        own = slice(start, start + CHUNK)
        rest = right[..., own, :] - _einsum("...tn,...nv->...tv", lower[..., own, :start], solved)
        part = _einsum("...tn,...nv->...tv", _inverse(lower[..., own, own]), rest)
        solved = jnp.concatenate([solved, part], axis=-2)
    return solved


def _inverse(lower: Float[Array, "*B T T"]) -> Float[Array, "*B T T"]:
    """Of 1 + `lower`, by joining diagonal blocks in pairs. A series in its powers would overflow when keys repeat."""
    index = np.arange(lower.shape[-1])
    level = np.frexp(index[:, None] ^ index)[1]  # An entry first lies in a diagonal block of size 2 ** level.
    inverse = jnp.eye(len(index)) - jnp.where(level == 1, lower, 0)
    for joined in range(2, level.max() + 1):
        corners = _einsum("...ij,...jk->...ik", jnp.where(level == joined, lower, 0), inverse)
        inverse -= _einsum("...ij,...jk->...ik", inverse, corners)
    return inverse


@jax.jit
def state_after(state: Float[Array, "B heads K V"], writes: Writes, on_path: Bool[Array, "B N"]) -> Array:
    """The state after the nodes `on_path`, which lead down from the root. With none, it is `state`."""
    last = jnp.where(on_path, jnp.arange(on_path.shape[1]), -1).max(axis=1)
    decay = jnp.where(last[:, None] >= 0, pick(writes.path_decays, last), 0)
    weights = jnp.exp(jnp.where(on_path[..., None], decay[:, None] - writes.path_decays, -jnp.inf))
    added = _einsum("bnhk,bnhv->bhkv", writes.keys * weights[..., None], writes.updates)
    return jnp.exp(decay)[..., None, None] * state + added


@jax.jit
def over_packed_rows(inputs: DeltaInputs, positions: Int[Array, "B T"]) -> Float[Array, "B T heads V"]:
    """Each token's output, in rows that hold several samples. A sample begins where `positions` is 0.

    A chunk's updates and outputs are linear in the state before it. So all chunks solve their systems at once, and
    the loop that carries the state from one to the next has only two products.
    """
    (batch, length, heads, size), steps = inputs.keys.shape, jnp.arange(CHUNK)

    def chunked(array: Array) -> Array:
        """[chunks, B, CHUNK, ...]."""
        padded = jnp.pad(array, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(batch, -1, CHUNK, *array.shape[2:]).swapaxes(0, 1)

    def prepare(own: DeltaInputs, positions: Array) -> tuple[tuple[Array, ...], Array]:
        began = steps - positions  # Where each token's sample began. Below 0 is in an earlier chunk.
        mask = (steps <= steps[:, None]) & (steps >= began[..., None])
        decays = _einsum("btn,bnh->bth", mask.astype(jnp.float32), own.log_decays)
        kept = (jnp.exp(decays) * (began < 0)[..., None])[..., None]  # How much of the state each token still sees.
        of_keys, of_queries = _overlaps(jnp.stack([own.keys, own.queries]), decays, own.keys, decays, mask)
        strengths = own.strengths[..., None]
        right = (strengths * jnp.concatenate([kept * own.keys, own.values], axis=-1)).swapaxes(1, 2)
        # With the state S before the chunk, its updates are `unread - reading @ S`.
        reading, unread = jnp.split(_solve(jnp.tril(strengths.swapaxes(1, 2) * of_keys, -1), right), [size], axis=-1)
        readers = jnp.stack([reading, (kept * own.queries).swapaxes(1, 2)])
        to_end = jnp.exp(jnp.where(mask[:, -1, :, None], decays[:, -1:] - decays, -jnp.inf))
        return (readers, unread, own.keys * to_end[..., None], kept[:, -1, ..., None]), of_queries

    def carry(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        readers, unread, keys, kept = chunk
        for_updates, for_queries = _einsum("rbhtk,bhkv->rbhtv", readers, state)
        updates = unread - for_updates
        return kept * state + _einsum("bthk,bhtv->bhkv", keys, updates), (for_queries, updates)

    chunks, of_queries = jax.vmap(prepare)(*jax.tree.map(chunked, (inputs, positions)))
    read, updates = lax.scan(carry, jnp.zeros((batch, heads, size, inputs.values.shape[-1])), chunks)[1]
    out = read + _einsum("cbhtn,cbhnv->cbhtv", of_queries, updates)
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, out.shape[-1])[:, :length]
