"""DFlash2: DFlash, with convolutions along the block, and a selector that scores each token given the one before."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.cache.attention import Attend
from jspec.cache.keys_values import KVCache
from jspec.common.errors import require
from jspec.common.sharding import per_shard
from jspec.core.context import DraftContext
from jspec.core.protocols import Drafter
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth.choices import Choices
from jspec.heads.block import BlockHead, DFlashConfig
from jspec.heads.block_drafter import BlockDrafter, BlockState, Chooser
from jspec.models.layers import DecoderLayer, LayerConfig, Linear
from jspec.models.outline import Outline
from pallas_kernels.top_k import top_log_probs

SIZES = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"  # Every format names them so too.
_SELECTOR_DEVIATION = 0.02


@dataclass(frozen=True)
class DFlash2Config(DFlashConfig):
    block_size: int = 8
    """Slots in the block, the root's included."""
    causal_windows: bool | None = False
    """Whether a layer with a window is causal within the block."""
    conv_kernel_size: int = 2
    """How many slots each convolution spans."""
    conv_group_size: int = 16
    """How many channels share the part of a convolution's kernel that depends on its input."""
    selector_rank: int = 256
    """The rank of the selector's score for a pair of tokens."""
    selector_top_k: int = 16
    """How many of each slot's likeliest tokens the selector chooses among."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in SIZES:
            require(getattr(self, name) >= 1, f"{name} must be at least 1, not {getattr(self, name)}.")
        require(self.conv_kernel_size <= self.block_size, "conv_kernel_size can be at most block_size.")
        require(not (self.markov_rank or self.confidence), "DFlash2 has no Markov or confidence head. DSpark has.")


class Convolutions(nnx.Module):
    """One on a sublayer's input and one on its output, each over a slot and those before it. They start as the
    identity.
    """

    def __init__(self, config: DFlash2Config, size: int, rngs: nnx.Rngs):
        span, group = config.conv_kernel_size, config.conv_group_size
        require(size % group == 0, f"conv_group_size must divide the hidden size of {size}, and {group} does not.")
        self.base_kernel = nnx.Param(jnp.zeros((2, span, size)).at[:, 0].set(1))
        self.kernel_projection = Linear(size, 2 * span * size // group, rngs)
        self.kernel_projection.weight[...] *= 0

    def __call__(self, sublayer: Callable[[Array], Array], x: Float[Array, "B slots H"]) -> Float[Array, "B slots H"]:
        base = self.base_kernel[...]
        by_group = self.kernel_projection(x).reshape(*x.shape[:2], *base.shape[:2], -1)
        kernels = base + jnp.repeat(by_group, x.shape[-1] // by_group.shape[-1], axis=-1)
        return _convolved(sublayer(_convolved(x, kernels[:, :, 0])), kernels[:, :, 1])


def _convolved(x: Float[Array, "B slots H"], kernels: Float[Array, "B slots span H"]) -> Array:
    earlier = (jnp.pad(x, ((0, 0), (back, 0), (0, 0)))[:, : x.shape[1]] for back in range(kernels.shape[2]))
    return jnp.asarray(sum(kernels[:, :, back] * shifted for back, shifted in enumerate(earlier)))


class ConvolvedLayer(DecoderLayer):
    def __init__(self, config: DFlash2Config, sizes: LayerConfig, index: int, rngs: nnx.Rngs):
        super().__init__(sizes, index, rngs)
        self.attention_conv = Convolutions(config, sizes.hidden_size, rngs)
        self.mlp_conv = Convolutions(config, sizes.hidden_size, rngs)

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        x += self.attention_conv(partial(self.self_attn, positions=positions, attend=attend), self.norm_input(x))
        return x + self.mlp_conv(self.mlp, self.post_attention_layernorm(x))


class Selector(nnx.Module):
    def __init__(self, vocab_size: int, draft_vocab: int, size: int, rank: int, rngs: nnx.Rngs):
        def normal(*shape: int) -> Array:
            return _SELECTOR_DEVIATION * jax.random.normal(rngs.params(), shape)

        self.predecessor_codebook = nnx.Param(normal(vocab_size, rank))
        self.successor_codebook = nnx.Param(normal(draft_vocab, rank))
        self.hidden_projection = Linear(size, rank, rngs)
        self.hidden_projection.weight[...] = normal(rank, size)

    def successors(self, hidden: Float[Array, "*B H"], columns: Int[Array, "*B K"]) -> Float[Array, "*B K R"]:
        """All of the score of a slot's candidates that does not depend on the token before."""
        return self.hidden_projection(hidden)[..., None, :].astype(jnp.float32) * self.successor_codebook[...][columns]

    def scores(self, before: Int[Array, "*B"], successors: Float[Array, "*B K R"]) -> Float[Array, "*B K"]:
        """What it adds to the logits of the candidates, after the token `before`."""
        return (jnp.take(self.predecessor_codebook[...], before, axis=0, mode="clip")[..., None, :] * successors).sum(
            -1
        )


class DFlash2(BlockHead):
    """DFlash2 (z-lab, 2026). Attributes are named as checkpoints name them."""

    config: DFlash2Config
    drafter_name = "dflash2"
    audit_options: ClassVar = {**BlockHead.audit_options, "selector_rank": 4, "selector_top_k": 3}

    def __init__(
        self, config: DFlash2Config, target: Outline, vocabulary: Array | None, rngs: nnx.Rngs,
        layer_config: LayerConfig | None = None,
    ):  # fmt: skip
        super().__init__(config, target, vocabulary, rngs, layer_config)
        sizes = target.vocab_size, len(self.token_ids()), target.hidden_size, config.selector_rank
        self.candidate_selector = Selector(*sizes, rngs)

    def new_layer(self, index: int, rngs: nnx.Rngs) -> DecoderLayer:
        return ConvolvedLayer(self.config, self.layer_config, index, rngs)

    def judge(
        self, hidden: Array, before: Array, logits: Array, target_logits: Array, labels: Array
    ) -> tuple[Array, Array]:
        """The selector's cross-entropy against the target's likeliest token, which takes the last candidate's place
        if it is not among them.
        """
        selector, wanted = self.candidate_selector, target_logits.argmax(axis=-1)[:, None]
        count = min(self.config.selector_top_k, logits.shape[-1])
        best = lax.optimization_barrier(lax.top_k(lax.stop_gradient(logits), count)[1])  # Or XLA sorts them all.
        columns, is_missing = jnp.concatenate([best, wanted], axis=-1), (best != wanted).all(axis=-1, keepdims=True)
        scores = jnp.take_along_axis(logits, columns, axis=-1)
        scores += selector.scores(before, selector.successors(hidden, columns))
        chosen = jnp.take_along_axis(best, scores[:, :-1].argmax(axis=-1)[:, None], axis=-1)[:, 0]
        is_rival = (best != wanted) & ~(is_missing & (jnp.arange(count) == count - 1))
        scores = jnp.where(jnp.pad(is_rival, ((0, 0), (0, 1)), constant_values=True), scores, -jnp.inf)
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.full(len(scores), count)), chosen == labels

    def narrow(self, columns: Array) -> None:
        super().narrow(columns)
        self.candidate_selector.successor_codebook = nnx.Param(self.candidate_selector.successor_codebook[...][columns])

    def drafter(self, min_confidence: float | None = None, confidence_threshold: float | None = None) -> Drafter:
        return SelectorDrafter(self, min_confidence, confidence_threshold)


class SelectorDrafter(BlockDrafter):
    """A node's choices are the next slot's candidates, as the selector scores them after that node's own token."""

    head: DFlash2

    def chooser(self, hidden: Array, shape: TreeShape, cache: KVCache, context: DraftContext) -> Chooser:
        selector, ids = self.head.candidate_selector, self.head.token_ids()
        best = partial(top_log_probs, count=min(self.head.config.selector_top_k, len(ids)), kernel=cache.kernel)
        log_probs, columns = per_shard(best, cache.mesh, (None,), (None, None))(self.head.logits(hidden))
        successors = selector.successors(hidden, columns)

        def choices(level: Array | int, parents: Int[Array, "B W"]) -> Choices:
            scores = log_probs[:, level, None] + selector.scores(parents, successors[:, level, None])
            own, own_columns = jax.nn.log_softmax(scores), jnp.broadcast_to(columns[:, level, None], scores.shape)
            if not shape.sampled:
                return Choices(own, ids[own_columns])
            nothing = jnp.full((*parents.shape, len(ids)), -jnp.inf)
            return Choices(jnp.put_along_axis(nothing, own_columns, own, axis=-1, inplace=False), ids)

        return choices

    def propose(
        self, key: Array, state: BlockState, shape: TreeShape, context: DraftContext
    ) -> tuple[Tree, BlockState]:
        # The authors sample from all the candidates, whatever top-k and top-p the target has.
        uncut = DraftContext.of(context).replace(
            top_k=jnp.zeros_like(context.top_k), top_p=jnp.ones_like(context.top_p)
        )
        return super().propose(key, state, shape, uncut)
